"""What failures print, in the words of SLURM and of the libraries, and what each line means.

In each table, an earlier entry explains the later ones.
"""

import re
from dataclasses import dataclass

from hpcbench.store.attempt_files import GPU_OUT_OF_MEMORY, MEMORY_KILL
from hpcbench.store.verdict import Cause


@dataclass(frozen=True)
class Symptom:
    """Lines that show a cause."""

    cause: Cause
    pattern: re.Pattern[str]
    meaning: str = ""
    """For a line that would mislead, or that few can read."""
    advice: str = ""
    """What to change, where the cause alone does not tell."""


def _shows(cause: Cause, *patterns: str, meaning: str = "", advice: str = "") -> Symptom:
    return Symptom(cause, re.compile("|".join(patterns)), meaning, advice)


FROM_SLURM = (
    _shows("node-failure", "DUE TO NODE FAILURE", "[Nn]ode failure on "),
    _shows("preempted", "DUE TO PREEMPTION", "DUE TO JOB REQUEUE"),
    _shows("host-oom", MEMORY_KILL),
    _shows("time-limit", "DUE TO TIME LIMIT", "timed-out and not checkpointable"),
)
"""What the system did to the job."""

FROM_SRUN = (
    _shows(
        "environment",
        "CPU binding outside of job step allocation",
        "Unable to satisfy cpu bind request",
        advice="add --set slurm.srun_args=--cpu-bind=none",
    ),
    _shows("disk", "Disk quota exceeded", "No space left on device"),
    _shows(
        "network",
        "Socket timed out on send/recv operation",
        "Unable to contact slurm controller",
        "Communication connection failure",
        "Zero Bytes were transmitted or received",
        "Connection (refused|timed out)",
        "Protocol authentication error",
        "(Invalid job|Job|Error generating job) credential",
        "Error configuring interconnect",
        "Requested nodes are busy",
        "Job prolog failed",
        "[Tt]imed out waiting for (task launch|job step)",
    ),
    # Pyxis indents the lines that it passes on from Enroot.
    _shows("environment", r"error: pyxis: {3,}(?!\[INFO|\[WARN)\S"),
    _shows(
        "environment",
        "Unable to create step for job|Step requested GRES",
        "(Task|Application) launch (for .* )?failed",
        "srun: (fatal: |unrecognized option|invalid option|error: Invalid)",
        "mutually exclusive\\.",
        r"execve\(\): ",
        r"error: pyxis: (?!child \d|printing| )",
        "spank.* failed",
        "TaskProlog failed",
        "No module named",
    ),
)
"""Why srun could not start the nodes' launchers."""

COLLECTIVE_TIMEOUT = "Watchdog caught collective operation timeout"

_COMPILER_FAILED = r"Command '\['[^']*\b(gcc|cc|g\+\+|clang|nvcc|ptxas)'.*returned non-zero exit"

_DEVICE_ASSERTION = _shows("error", r"thread: \[[\d,]+\] Assertion `")
"""After one, every call of CUDA fails, with whatever error comes to hand."""

NCCL_WARNING = _shows("error", "NCCL WARN ")

NETWORK_CARD = _shows(
    "network",
    "NET/IB ?: Got (completion|CQE|async event).*(error|status=)",
    "NET/OFI (Request .* completed with error|Unable to retrieve completion)",
    "Call to ibv_modify_qp failed with .*timed out",
)

FROM_PROGRAM = (
    _shows(
        "hardware",
        "uncorrectable (ECC|NVLink) error",
        "Invalid access of peer GPU memory over nvlink",
        "GPU has fallen off the bus",
        "GPU is lost",
        "GPU requires reset",
        "Unable to determine the device handle for GPU",
        "(capable|HIP) device.{0,12} busy or unavailable",
        "CUDA unknown error|CUDA error: unknown error|Cuda failure (999 )?'unknown error'",
        "cudaError(Contained|ECCUncorrectable|NvlinkUncorrectable|DevicesUnavailable)",
        "CUDA_ERROR_(ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE|CONTAINED)",
        "HW Exception by GPU node",
        "hipErrorECCNotCorrectable",
        "Failed to bind NVLink SHARP",
    ),
    _shows(
        "hardware",
        "(802|CUDA error|Cuda failure)[:' ]+system not yet initialized",
        meaning="the node's NVSwitch fabric manager is not running",
    ),
    _DEVICE_ASSERTION,
    _shows("gpu-oom", GPU_OUT_OF_MEMORY),
    _shows(
        "gpu-oom",
        "Unable to find a valid cuDNN algorithm",
        "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate",
        "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        meaning="usually, no GPU memory was left for the library's workspace",
    ),
    _shows(
        "gpu-oom",
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED at .*CUDACachingAllocator",
        meaning="torch failed as it wrote its out-of-memory message, as it does on a MIG slice",
    ),
    _shows(
        "shared-memory",
        "killed by signal: Bus error",
        "insufficient shared memory",
        "shared memory segment",
        "unable to (allocate shared memory|write to file </torch_)",
        "/dev/shm.*No space left",
    ),
    _shows("disk", "Disk quota exceeded", "No space left on device", "disk is full"),
    _shows(
        "disk",
        "PytorchStreamWriter failed writing file",
        r"inline_container.cc:\d+\] \. unexpected pos \d+ vs \d+",
        meaning="torch.save could not write, as when a disk is full or a quota used up",
    ),
    _shows(
        "environment",
        r"ibv_(reg_\w*mr\w*|create_(cq|qp)\w*)\b.* failed.*Cannot allocate memory",
        r"Call to ibv_(reg_mr|create_cq|create_qp)\w* failed(?! with)",
        "Unable to register memory.*Cannot allocate memory",
        meaning="the locked-memory limit, ulimit -l, is too low",
        advice="keep the login node's locked-memory limit from the job with "
        "--set slurm.options.propagate=NONE, or ask the site to raise it",
    ),
    _shows(
        "environment",
        r"Call to ibv_\w+ failed with (?!.*timed out)",
        "NET/OFI (?!Request|Unable to retrieve)"
        ".*(Invalid argument|No data available|not supported|not implemented|Bad address)",
        meaning="NCCL could not set up the network card",
        advice="load the site's NCCL or network plug-in module, or set the variables that it "
        "prescribes, such as NCCL_IB_HCA, with --set slurm.env.NAME=VALUE",
    ),
    _shows(
        "environment",
        "Flow control triggered due to failure to append LE",
        "LE resources not recovered during flow control",
        meaning="the Slingshot card ran out of match entries",
        advice="add --set slurm.env.FI_CXI_RX_MATCH_MODE=hybrid",
    ),
    _shows(
        "environment",
        "Bootstrap : no socket interface found",
        "NET/(Socket|IB) : (no|No IP|No usable listening) interface found",
        "Unable to find address for: ",
        r"connectFullMesh failed.*\[127\.0\.1\.1\]",
        advice="name an interface that every node has, with "
        "--set slurm.env.NCCL_SOCKET_IFNAME=NAME (GLOO_SOCKET_IFNAME for CPU ranks)",
    ),
    _shows(
        "environment",
        "Must bind to a non-empty set of CPU indices",
        "numactl CLI is required for NUMA binding",
        advice="in place of torchrun's --numa-binding, use --set slurm.bind=gpu",
    ),
    _shows(
        "environment",
        "Too many open files",
        advice="use fewer loader workers, or add `ulimit -n hard` to slurm.setup",
    ),
    _shows(
        "environment",
        "can't start new thread",
        "(Thread creation failed|pthread_create.* failed.*|fork|what\\(\\)): +Resource temporarily",
        meaning="usually, the limit on processes and threads, ulimit -u, is too low",
        advice="use fewer loader workers, or add `ulimit -u hard` to slurm.setup",
    ),
    _shows(
        "network",
        r"\b429\b.{0,20}Too Many Requests|too many 429 error",
        r"(?i:status(?:[ _]code)?|HTTP)\W{1,3}429\b",
        meaning="the server limits requests, and every rank may be making its own",
    ),
    _shows(
        "network",
        "50[0234] Server Error: |HTTP Error 50[0234]: |Server error '50[0234] ",
        r"HTTPS?ConnectionPool\(host='(?!localhost|127\.).*Read timed out",
    ),
    _shows(
        "environment",
        r"HTTPS?ConnectionPool\(host='(?!localhost|127\.).*Max retries exceeded",
        "urlopen error .*(Name or service|name resolution|unreachable|timed out)",
        "CommError: Run initialization has timed out",
        meaning="compute nodes often have no internet",
        advice="download the files on the login node, then add --force; for W&B, add "
        "--set slurm.env.WANDB_MODE=offline",
    ),
    _shows(
        "network",
        "Stale file handle",
        r"\[Errno 108\] Cannot send after transport endpoint shutdown",
        meaning="a shared file system lost the file, or its server",
    ),
    _shows(
        "host-oom",
        "DefaultCPUAllocator: (can't allocate|not enough) memory",
        "std::bad_alloc",
        "(?<!OutOf)MemoryError",
        "Cannot allocate memory",
        r"Failed to (CUDA host alloc|malloc) \d+ bytes",
    ),
    _shows(
        "environment",
        "No module named",
        "ImportError: ",
        "error while loading shared libraries",
        "(OSError: |Could not load library libcudnn).*cannot open shared object file",
        "undefined symbol: ",
        r"version `(GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found",
        ": command not found",
        r"execve\(\): ",
        'FATAL: {3,}|FATAL: +(While|could not|container creation|Unable to|".*not found)',
        "Lmod has detected the following error",
        "Unable to locate a modulefile",
        "CUDA_HOME (does not exist|environment variable is not set)",
        "Ninja is required to load|Error building extension '",
        "Failed to find C compiler|No working C\\+\\+ compiler|Python.h: No such file",
        "Cannot find a working triton installation|libcuda.so cannot found",
        _COMPILER_FAILED,
        "CUDA version .* (does not match|mismatches) the version",
        "invalid device (ordinal|function)",
        "no GPUs found|device < num_gpus INTERNAL ASSERT",
        "CUDA driver initialization failed",
        "No (CUDA|HIP) GPUs are available",
        "no (CUDA|ROCm)-capable device is detected|(cuda|hip)ErrorNoDevice",
        "cudaError(InsufficientDriver|NoKernelImageForDevice)|hipErrorInsufficientDriver",
        "Found no NVIDIA driver",
        "driver on your system is too old",
        "driver version is insufficient",
        "CUDA driver is a stub library",
        "unsupported display driver / cuda driver combination",
        "forward compatibility was attempted on non supported HW",
        "Driver/library version mismatch",
        "PTX was compiled with an unsupported toolchain",
        "Torch not compiled with CUDA",
        "doesn't have (NCCL|MPI) built in",
        "no kernel image is available|hipErrorNoBinaryForGpu",
        "(CUBLAS|CUDNN)_STATUS_(ARCH_MISMATCH|(SUBLIBRARY_)?VERSION_MISMATCH|SUBLIBRARY_LOADING)",
        "cuDNN version incompatibility",
        "rocBLAS error: Cannot read",
        "MIOpen.*(database is locked|readonly database|Cannot open database file)",
        r"Failed to initialize any NET plugin|Error: network .* not found",
        "LocalEntryNotFoundError",
        "OfflineModeIsEnabled",
        "couldn't connect to 'https",
    ),
    _shows("error", "Duplicate GPU detected", "Multiple Ranks are using the same GPU"),
)
"""What the program ran into."""

OFTEN_SURVIVED = re.compile(
    "No module named|ImportError|command not found|cannot open shared object|undefined symbol"
    "|CUDA_HOME|triton|Ninja|NET plugin|(?i:no (cuda|hip|rocm|nvidia|gpus))|OfflineMode"
    "|(CUDA|HIP) out of memory"
)
"""Lines of `FROM_PROGRAM` that a program also prints when it goes on: without something optional,
or with a smaller batch."""

SECONDARY = (
    _shows("network", COLLECTIVE_TIMEOUT),
    _shows(
        "network",
        NETWORK_CARD.pattern.pattern,
        "nccl(System|Remote)Error",
        "remote process exited",
        "NCCL operations have failed or timed out",
        "watchdog got stuck for",
        "NCCL communicator was aborted",
        "retrieving ncclUniqueId from .* got error",
        "Rendezvous(Connection|Timeout)Error",
        "Dist(Network|Store)Error",
        "client socket has timed out|Timed out initializing process group",
        "EADDRINUSE|server socket has failed to listen",
        r"Timed out waiting \d+ms for",
        "Connection (closed|reset) by (remote )?peer",
        "[Ss]ocket\\w*: [Cc]onnect to .* (failed|returned)",
        "Failed to recv, got 0 bytes",
        "Gloo connectFullMesh failed",
        "DEADLINE_EXCEEDED|DeadlineExceededError|[Bb]arrier timed out",
        "UNAVAILABLE: .*(connect|Socket closed|heartbeat)|stopped sending heartbeats",
        r"Socket Timeout|wait timeout after \d+ms|failed to pass monitoredBarrier",
        "(?i:timed out|timeout).{0,40} waiting for .{0,20}(clients|peers?|ranks?|workers|tasks)\\b",
    ),
    _shows(
        "error",
        "Tried to allocate more than 1EB",
        meaning="no tensor is that large: a size was read from a failed or mismatched collective",
    ),
)
"""Failures that are also how a rank sees another's death, and count only if nothing else does."""


def symptoms_of(cause: Cause) -> list[Symptom]:
    return [symptom for symptom in FROM_PROGRAM if symptom.cause == cause]


EXPLAINED_IN_LOG = {
    "CUDA|CUBLAS|CUDNN|HIP": [_DEVICE_ASSERTION],
    "DataLoader worker (?!process)": symptoms_of("shared-memory"),
    "miopenStatus(Unknown|Internal)Error": [*FROM_PROGRAM, _shows("error", "MIOpen Error: ")],
    f"Error building extension '|{_COMPILER_FAILED}": [
        *symptoms_of("disk"),
        _shows("environment", "ld: cannot find ", "(: (fatal )?|#)error:? (?!ld returned)"),
    ],
}
"""Exceptions that only say that something failed, and the lines of the log that say what."""
