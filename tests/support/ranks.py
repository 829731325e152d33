"""Starting ranks on a job directly, as a node's launcher does, and making their result."""

import os
import subprocess
import sys
import time
from pathlib import Path

from hpcbench.launch.probe_settings import probe_settings
from hpcbench.launch.results import rank_reports, recording
from hpcbench.probe.settings import ATTEMPT_VARIABLE, SETTINGS_VARIABLE
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.store.job import JOB, RESULT, Job, Prepared, Resources
from hpcbench.store.result import read_result
from support.preloaded import preloaded_environment

DRIVER = Path(__file__).with_name("driver.py")


def write_job(folder, *, ranks=1, workers=0, threads=1, workload=None, cache=None, **sections):
    """An attempt's folder for one run: of a built-in workload if there is a `cache` for it."""
    workload = {"device": "cpu"} | ({} if cache else {"script": "own.py"}) | (workload or {})
    grid = {"gpus": ranks, "cpus_per_gpu": 1}
    spec = Spec.model_validate({"workload": workload, "grid": grid} | sections)
    settled, prepared = spec.workload.on("cpu"), Prepared()
    if cache:
        from hpcbench.workloads.preparation import prepare_workload

        prepared = prepare_workload(settled, cache)
    job = Job(
        campaign="test",
        run=expand(spec, local="slurm" not in sections)[0],
        workload=settled,
        batch=spec.batch,
        measure=spec.measure,
        loader_workers=workers,
        threads=threads,
        resources=Resources(nodes=1, gpus_per_node=ranks, cpus_per_node=ranks, time_s=600),
        prepared=prepared,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / JOB).write_text(job.model_dump_json())
    return folder


def job_environment(folder):
    """The variables that put a process into the attempt in `folder`."""
    settings = probe_settings(Job.load(folder), folder)
    return {
        ATTEMPT_VARIABLE: str(folder),
        SETTINGS_VARIABLE: settings.to_json() if settings else "",
    }


def enter_job(monkeypatch, folder):
    for name, value in job_environment(folder).items():
        monkeypatch.setenv(name, value)


def run_attempts(ranks, program, folders, *, one_process=False, **options):
    """Have real ranks call `attempt(folder)` of a module in `support`, for each folder."""
    flags = ["--one-process"] if one_process else []
    return torchrun(ranks, DRIVER, *flags, program, *folders, **options)


def errors_in(folder):
    """The tracebacks of the ranks whose attempt raised."""
    return "".join(path.read_text() for path in sorted(folder.glob("error-*.txt")))


def torchrun(ranks, *program, attempt=None, threads=1, status=0, timeout=400, fresh=False):
    """Run a program on real ranks, and check its exit status. `fresh` ones share no imports."""
    env = {"OMP_NUM_THREADS": str(threads), "HF_HUB_OFFLINE": "1"}
    env |= {"HPCBENCH_STARTED": str(time.time())} | (job_environment(attempt) if attempt else {})
    env |= {} if fresh else preloaded_environment()
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *launcher, f"--nproc-per-node={ranks}", *map(str, program)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stdout + done.stderr[-6000:]
    return done


def has_result(folder):
    """Make the result of the ranks' reports, if there are any, as the conductor would."""
    job = Job.load(folder)
    if reports := rank_reports.last_reports(folder, job.run.gpus, exited_with_0=True):
        recording.record_steps(job, folder, reports, None)
    return (folder / RESULT).exists()


def result_in(folder):
    assert has_result(folder), errors_in(folder)
    return read_result(folder / RESULT)


def checks(findings):
    """The names of the checks that fired, less those that depend on the machine and its load."""
    return {finding.check for finding in findings} - {"cores", "few-cores", "drift"}
