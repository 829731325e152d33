"""Failures replayed from the fixed phrases of their libraries. No GPU library runs here."""

import math
import sys
from pathlib import Path

import pytest

from hpcbench.campaign.tracking.clues import Evidence, Log
from hpcbench.campaign.tracking.diagnosis import diagnose
from hpcbench.campaign.tracking.evidence import verdict_from_files
from hpcbench.campaign.tracking.retry import remedy
from hpcbench.launch.launchers import START
from hpcbench.launch.processes import oom_kills
from hpcbench.slurm.limits import Limits
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.store.attempt_files import Ended, NodeEnd, RankError, Started
from hpcbench.store.folder import Attempt
from support.campaigns import Bench, wrap


def nccl(kind, last):
    return (
        "DistBackendError: NCCL error in: NCCLUtils.cpp:77 (run with NCCL_DEBUG=INFO for details)\n"
        f"{kind}: a general sentence.\nLast error:\n{last}"
    )


TIMEOUT = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"
ABSURD = "OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
LAUNCH_FAILURE = "watchdog thread terminated with exception: CUDA error: unspecified launch failure"
FLOW_CONTROL = (
    "libfabric:4:17:cxi:core:cb():24<warn> Flow control triggered due to failure to append LE."
)
PEER = "RuntimeError: Connection closed by peer [10.0.0.2]:4711"
RAISED = [
    (nccl("ncclUnhandledCudaError", "Failed to CUDA calloc 8388608 bytes"), "gpu-oom", "calloc"),
    ("RuntimeError: Unable to find a valid cuDNN algorithm to run convolution", "gpu-oom", "cuDNN"),
    (
        "RuntimeError: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "gpu-oom",
        "CUBLAS",
    ),
    ("RuntimeError: Triton Error [CUDA]: out of memory", "gpu-oom", "Triton"),
    ("RuntimeError: CUDA-capable device(s) is/are busy or unavailable\nmore", "hardware", "busy"),
    (
        "RuntimeError: from cudaGetDeviceCount(). Error 802: system not yet initialized",
        "hardware",
        "802",
    ),
    (
        nccl(
            "ncclSystemError", "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
        ),
        "environment",
        "Cannot allocate memory (the locked-memory limit",
    ),
    (
        nccl("ncclInternalError", "Bootstrap : no socket interface found"),
        "environment",
        "Bootstrap",
    ),
    (
        "MissingCUDAException: CUDA_HOME does not exist, unable to compile",
        "environment",
        "CUDA_HOME",
    ),
    ("RuntimeError: HIP error: invalid device function", "environment", "HIP"),
    (
        "RuntimeError: [enforce fail at inline_container.cc:664] . unexpected pos 7 vs 5",
        "disk",
        "torch.save",
    ),
    (
        nccl("ncclInvalidUsage", "Duplicate GPU detected : rank 3 and rank 0"),
        "error",
        "Duplicate GPU",
    ),
    (
        nccl("ncclInternalError", "Attribute busid of node nic not found"),
        "error",
        "Attribute busid",
    ),
    (
        nccl("ncclRemoteError", "NET/IB : Got completion from peer with error 12"),
        "network",
        "error 12",
    ),
    (ABSURD, "error", "no tensor is that large"),
    (nccl("ncclUnhandledCudaError", "Cuda failure 999 'unknown error'"), "hardware", "999"),
    (nccl("ncclSystemError", "Something new"), "network", "Something new"),
    (
        nccl("ncclSystemError", "Call to ibv_modify_qp failed with error Invalid argument"),
        "environment",
        "could not set up the network card",
    ),
    (
        nccl("ncclSystemError", "Call to ibv_modify_qp failed with error Connection timed out"),
        "network",
        "timed out",
    ),
    (
        "RuntimeError: NCCL error in: a.cpp:7\nncclSystemError: check NCCL warnings for the reason",
        "network",
        "ncclSystemError",
    ),
    ("RuntimeError: can't start new thread", "environment", "ulimit -u"),
    ("OSError: [Errno 116] Stale file handle", "network", "shared file system"),
    ("URLError: <urlopen error [Errno -2] Name or service not known>", "environment", "internet"),
    ("XlaRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Tasks:\n/task:1", "network", "task:1"),
    ("RuntimeError: Timed out after 901 seconds waiting for clients. 3/4", "network", "3/4"),
    ("RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 9 ms", "network", "Ranks"),
    ("HfHubHTTPError: 429 Client Error: Too Many Requests for url: /a", "network", "429"),
    ("HTTPError: HTTP Error 429: Too Many Requests", "network", "429"),
    ("HTTPError: 503 Server Error: Service Unavailable for url: /a", "network", "503"),
    ("ValueError: 429 rows, and a timeout of 0", "error", "429 rows"),
    ("RuntimeError: Error(s) in loading for Net:\n\tMissing key: w", "error", "Net: Missing key"),
    ("ConfigError: 1 problem:\n\n  in model:\n    no width\nmore", "error", "model: no width"),
]


def verdict(*nodes, errors=(), launch_log="", ends=()):
    logs = [Log(f"node-{n}.log", text, f"n{n + 1}") for n, text in enumerate(nodes)]
    return diagnose(
        Evidence(
            state="FAILED",
            hosts=("n1", "n2"),
            ended=Ended(time=0, elapsed_s=1, status=1),
            logs=[Log("launch.log", launch_log), *logs],
            errors=[Log(f"node-{n}.log", text, f"n{n + 1}") for n, text in errors],
            node_ends=[NodeEnd(elapsed_s=1, **end) for end in ends],
        )
    )


def is_retried(found):
    spec = Spec()
    job = make_jobs(spec, expand(spec), "cuda")[0]
    return remedy(job, found, Limits(), math.inf).resources is not None


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("exception", "cause", "words"), RAISED)
def test_exceptions(exception, cause, words, recorded):
    printed = "".join(f"[rank1]: {line}\n" for line in exception.splitlines())
    log = f"NCCL INFO NET/Plugin: none found\nTraceback (most recent call last):\n{printed}"
    found = verdict("", log, errors=[(1, exception)] if recorded else [])
    assert (found.cause, found.log) == (cause, "node-1.log")
    assert words in found.detail
    assert found.nodes == (("n2",) if cause == "hardware" else ())
    assert is_retried(found) == (cause in ("hardware", "network"))


@pytest.mark.parametrize("error", [ABSURD, "UnpicklingError: invalid load key"])
def test_what_follows_a_timeout_is_its_consequence(error):
    assert verdict(f"{TIMEOUT}\n{error}", errors=[(0, error)]).detail == TIMEOUT
    assert verdict(TIMEOUT, ABSURD, errors=[(1, ABSURD)]).cause == "network"


@pytest.mark.parametrize(
    ("printed", "error", "cause"),
    [
        (
            "a.cu:7: select: block: [3,0,0], thread: [9,0,0] Assertion `index < size` failed.",
            "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`",
            "error",
        ),
        (
            "n1:7:8 [0] NCCL WARN Cuda failure 'out of memory'",
            "RuntimeError: NCCL error in: a.cpp:7, unhandled cuda error",
            "gpu-oom",
        ),
        (
            "/usr/bin/ld: cannot find -lcuda",
            "CalledProcessError: Command '['/usr/bin/gcc', 'a.c']' returned non-zero exit status 1",
            "environment",
        ),
        (
            "MIOpen Error: Code object build failed",
            "RuntimeError: miopenStatusUnknownError",
            "error",
        ),
        ("n1:7:8 [0] NCCL WARN No path", "RuntimeError: NCCL error in: a.cpp:7, internal", "error"),
    ],
)
def test_an_exception_that_only_says_that_something_failed(printed, error, cause):
    found = verdict(f"{printed}\n{error}", errors=[(0, error)])
    assert (found.cause, found.detail) == (cause, printed)


THREADS = "blas_thread_init: pthread_create failed for thread 9: Resource temporarily unavailable"


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("printed", "error", "cause"),
    [
        (THREADS, "BlockingIOError: [Errno 11] Resource temporarily unavailable", "environment"),
        ("cp: error writing 'a': No space left on device", "EOFError: Ran out of input", "disk"),
        ("python: No module named prepare", "CalledProcessError: status 1", "environment"),
        ("No module named 'apex'", "KeyError: 'lr'", "error"),
        ("CUDA out of memory.\nstep 4 loss 2.5", "KeyError: 'lr'", "error"),
    ],
)
def test_a_known_line_before_an_unknown_exception(printed, error, cause, recorded):
    log = f"{printed}\nTraceback (most recent call last):\n  File a.py\n{error}\n"
    found = verdict(log, errors=[(0, error)] if recorded else [])
    assert found.cause == cause
    assert found.detail.startswith(error if cause == "error" else printed)
    assert found.detail.endswith(error)


def test_last_output_that_ends_in_a_colon_keeps_its_next_line():
    found = verdict("error: cannot read the config:\n  line 4 has a tab\n")
    assert found.detail.endswith("cannot read the config: line 4 has a tab")


def test_an_exception_in_a_destructor_is_not_the_cause():
    trace = "Traceback (most recent call last):\n  File a.py\n"
    log = f"{trace}KeyError: 'lr'\nException ignored in: <function>\n{trace}AttributeError: x\n"
    assert verdict(log).detail == "KeyError: 'lr'"


def from_files(files):
    folder = Path("runs/a/attempt-1")
    folder.mkdir(parents=True)
    Started(time=0, hosts=("n1", "n2")).write(folder)
    Ended(time=0, elapsed_s=1, status=1).write(folder)
    for name, text in files.items():
        (folder / name).write_text(text if isinstance(text, str) else text.model_dump_json())
    return verdict_from_files(Path(), Attempt(folder, 1))


@pytest.mark.parametrize(
    ("earlier", "cause"),
    [("OutOfMemoryError: CUDA out of memory.", "gpu-oom"), ("ImportError: no apex", "error")],
)
def test_the_exception_that_was_being_handled(earlier, cause):
    error = RankError(node=0, time=0, message="RuntimeError: step 3 failed", earlier=[earlier])
    assert from_files({"error-0.json": error}).cause == cause


def test_a_warning_that_nccl_wrote_to_its_own_file():
    warning = "NCCL WARN NET/IB : Got completion from peer 10.0.0.1 with status=12"
    error = RankError(node=1, time=0, message=nccl("ncclRemoteError", "remote process exited"))
    found = from_files({"error-2.json": error, "nccl-n2-77.log": f"NCCL INFO up\n{warning}\n"})
    assert (found.cause, found.detail) == ("network", warning)
    assert found.log.endswith("nccl-n2-77.log")


def test_enroots_own_words_come_before_pyxis_summary():
    lines = ["container start failed", "printing log file:", "    [INFO] a", "    no /bin/sh"]
    found = verdict(launch_log="".join(f"slurmstepd: error: pyxis: {line}\n" for line in lines))
    assert (found.cause, found.detail) == ("environment", "slurmstepd: error: pyxis: no /bin/sh")


def test_what_precedes_a_timeout_is_its_cause():
    error = "OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"
    assert verdict(f"{error}\n{TIMEOUT}", errors=[(0, error)]).cause == "gpu-oom"


def test_a_peers_lost_connection_is_not_the_last_words_of_the_rank_that_left():
    log = f"error: no file data.bin\nstep 3\nTraceback (most recent call last):\n[rank0]: {PEER}"
    found = verdict(log, errors=[(0, "SystemExit: 2"), (0, PEER)])
    assert found.detail == "a rank exited with status 2, after: error: no file data.bin"


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("No module named 'apex', using torch\nerror: no key lr", "error: no key lr"),
        ("val error: 0.2 by default\nloss is NaN, stopping", "loss is NaN, stopping"),
        ("ValueError: bad\n\nSet the environment variable HYDRA_FULL_ERROR=1", "ValueError: bad"),
    ],
)
def test_lines_that_only_look_like_the_reason_for_an_exit(log, words):
    found = verdict(log, errors=[(0, "SystemExit: 1")])
    assert found.detail == f"a rank exited with status 1, after: {words}"


def test_a_gpu_that_torch_only_warned_of_is_the_nodes_fault():
    log = "UserWarning: CUDA initialization: Error 802: system not yet initialized"
    found = verdict("", log, errors=[(1, "RuntimeError: No CUDA GPUs are available")])
    assert (found.cause, found.nodes) == ("hardware", ("n2",))


@pytest.mark.parametrize(("status", "cause"), [(1, "error"), (137, "host-oom")])
def test_a_kill_for_memory_counts_only_if_a_process_of_the_job_was_killed(status, cause):
    assert verdict("no", ends=[{"node": 0, "status": status, "oom_kills": 1}]).cause == cause


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("4:memory:/job_7\n0::/\n", "memory/job_7/memory.oom_control"),
        ("0::/job_7\n", "job_7/memory.events"),
    ],
)
def test_kills_are_counted_in_the_jobs_control_group(tmp_path, groups, file):
    for name, text in {
        "proc/self/cgroup": groups,
        "proc/vmstat": "oom_kill 9\n",
        f"sys/fs/cgroup/{file}": "oom_kill_disable 1\noom 5\noom_kill 2\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert oom_kills(tmp_path) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("printed", "end", "cause", "words"),
    [
        (
            f"{LAUNCH_FAILURE}\nCUDA kernel errors might be asynchronously reported\n"
            "terminate called after throwing an instance of 'c10::DistBackendError'",
            "os.abort()",
            "error",
            f"SIGABRT, after: {LAUNCH_FAILURE}",
        ),
        (FLOW_CONTROL, "os.abort()", "environment", "failure to append LE"),
        ("DistNetworkError: failed to connect", "sys.exit(1)", "network", "failed to connect"),
        ("the corpus is empty", "sys.exit(1)", "error", "status 1, after: the corpus is empty"),
    ],
)
def test_last_words(printed, end, cause, words):
    Path("train.py").write_text(
        "import os, resource, sys\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"print('step 1')\nprint({printed!r})\n{end}\n"
    )
    rank = [
        sys.executable,
        "-S",
        START,
        "hpcbench.launch.rank",
        "train.py",
        "train.py",
    ]
    bench = Bench(
        workload={"command": rank, "device": "cpu"}, slurm={"env": {"RANK": 0, "GROUP_RANK": 0}}
    )
    (run,) = bench.submit(local=True).runs
    assert run.cause == cause
    assert words in run.detail


@pytest.mark.parametrize(
    ("error", "status", "cause"),
    [
        (
            "Unable to confirm allocation for job 7: Socket timed out on send/recv operation",
            1,
            "network",
        ),
        (
            "CPU binding outside of job step allocation, allocated CPUs are: 0xF.",
            192,
            "environment",
        ),
    ],
)
def test_sruns_own_error(cluster, monkeypatch, error, status, cause):
    wrap(monkeypatch, "srun", f"echo 'srun: error: {error}' >&2; exit {status}")
    bench = Bench()
    bench.submit()
    (run,) = bench.ended()
    assert (run.cause, run.detail, run.log.name) == (cause, f"srun: error: {error}", "launch.log")
    assert bench.resubmit(dry_run=True)[0].retried == (cause == "network")


def test_an_error_of_sruns_that_is_not_known_is_still_shown():
    found = verdict(
        launch_log="srun: error: something new\nsrun: error: n1: task 0: Exited with exit code 1"
    )
    assert (found.cause, found.detail, found.log) == (
        "error",
        "srun: error: something new",
        "launch.log",
    )
