"""The one program that tests give to torchrun: `[--one-process] MODULE FOLDER...`.

Each rank calls `attempt(folder)` of `support.MODULE` for each attempt's folder, and leaves
`error-RANK.txt` there if that raises. Starting a rank takes longer than a tiny job does, so the
imports are shared. Each attempt then runs in a fork, and so leaves nothing to the next: a process
group that one has dropped would hang the loader workers of another, as they collect it. A GPU does
not survive a fork, which is what `--one-process` is for.
"""

import os
import sys
import traceback
from importlib import import_module
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])
from hpcbench.probe.failures import is_success  # noqa: E402
from support.ranks import job_environment  # noqa: E402


def run_attempt(program, folder):
    environment = dict(os.environ)
    os.environ.update(job_environment(folder))
    try:
        program.attempt(folder)
    except BaseException as error:
        if not is_success(error):
            (folder / f"error-{os.environ['RANK']}.txt").write_text(traceback.format_exc())
    os.environ.clear()
    os.environ.update(environment)


def keep_keys_apart(prefix):
    """All attempts meet at torchrun's store."""
    import torch.distributed as dist

    rendezvous = sys.modules["torch.distributed.rendezvous"]
    create = rendezvous._create_c10d_store
    rendezvous._create_c10d_store = lambda *a, **k: dist.PrefixStore(prefix, create(*a, **k))


def exit_at_once():
    """Destroying a DDP wrapper can deadlock with gloo's threads."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def run_in_fork(program, folder):
    if os.fork() == 0:
        keep_keys_apart(str(folder))
        run_attempt(program, folder)
        exit_at_once()
    assert os.wait()[1] == 0, f"the process of {folder} died"


def main(arguments):
    one_process = arguments[0] == "--one-process"
    name, *folders = arguments[one_process:]
    program = import_module(f"support.{name}")
    for folder in map(Path, folders):
        (run_attempt if one_process else run_in_fork)(program, folder)
    distributed = sys.modules["torch.distributed"]
    if distributed.is_initialized():
        distributed.barrier()
    exit_at_once()


if __name__ == "__main__":
    main(sys.argv[1:])
