"""Runs one rank's program as Python would, and records the exception that ends it.

torchrun starts this file by its path, perhaps in a container without hpcbench, so it uses the
standard library alone, unless `--attach` asks it to measure a program that has no Recorder:

    rank.py -m MODULE                             one of hpcbench's own
    rank.py [--attach] --module MODULE [ARG ...]  as `python -m`
    rank.py [--attach] COPY ORIGINAL [ARG ...]    the script's copy runs, as if it were the original
"""

import importlib.machinery
import importlib.util
import itertools
import json
import linecache
import os
import runpy
import sys
import time
import traceback
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path


class _CannotAttach(Exception):
    failure_cause = "environment"


def _run(argv: list[str]) -> None:
    del sys.path[0]  # this file's folder
    if cores := os.environ.get("HPCBENCH_RANK_CORES"):
        os.sched_setaffinity(0, json.loads(cores)[int(os.environ["LOCAL_RANK"])])
    attach = argv[0] == "--attach"
    kind, *sys.argv = argv[1:] if attach else argv
    # Arguments with a credential come this way, since any user of a node can read a command line.
    sys.argv += json.loads(os.environ.pop("HPCBENCH_ARGUMENTS", "[]"))
    with _attached() if attach else nullcontext():
        if kind not in ("-m", "--module"):
            _run_script(Path(kind), sys.argv[0])
            return
        if kind == "--module":
            sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _run_script(copy: Path, original: str) -> None:
    """The code bears the original's name, by which Hydra and others find the files around it."""
    sys.path.insert(0, str(Path(original).resolve().parent))
    source = copy.read_bytes()
    code = compile(source, original, "exec", dont_inherit=True)
    # `inspect`, and so TorchScript and Triton, must read the code that runs, not a later edit.
    lines = importlib.util.decode_source(source).split("\n")
    linecache.cache[original] = len(source), None, [f"{line}\n" for line in lines], original
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = original
    script.__loader__ = importlib.machinery.SourceFileLoader("__main__", original)
    exec(code, script.__dict__)


def _attached() -> AbstractContextManager[None]:
    """Measure with the hpcbench that this file is part of, whichever one is installed here."""
    package = Path(__file__).parents[1] / "__init__.py"
    try:
        if "hpcbench" not in sys.modules:
            spec = importlib.util.spec_from_file_location("hpcbench", package)
            assert spec and spec.loader
            sys.modules["hpcbench"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["hpcbench"])
        session = importlib.import_module("hpcbench.probe.attach.session")
        attached: AbstractContextManager[None] = session.Session(_record)
    except (ImportError, SyntaxError, TypeError) as error:
        raise _CannotAttach(
            f"{sys.executable} cannot load hpcbench to measure the script ({error}); it needs "
            "Python 3.11 or later with hpcbench's dependencies. Install hpcbench there, or set "
            "workload.timing to wall"
        ) from None
    return attached


def _describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(type(error), error)).strip()
    text = str(error) if getattr(error, "failure_cause", None) else text
    return text if len(text) < 8000 else f"{text[:4000]}\n{text[-4000:]}"


def _led_to(error: BaseException) -> Iterator[BaseException]:
    """The exceptions behind this one, nearest first."""
    while link := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        yield (error := link)


def _record(error: BaseException) -> None:
    # Hydra, among others, prints an exception and then calls sys.exit(1).
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        error = error.__context__ or error
    record = {
        "rank": int(os.environ["RANK"]),
        "node": int(os.environ["GROUP_RANK"]),
        "time": time.time(),
        "message": _describe(error),
        "cause": getattr(error, "failure_cause", None),
        "earlier": [_describe(each) for each in itertools.islice(_led_to(error), 5)],
    }
    path = Path(os.environ["HPCBENCH_ATTEMPT"], f"error-{record['rank']}.json")
    with suppress(OSError):  # the error may well be a full disk
        path.write_text(json.dumps(record))


if __name__ == "__main__":
    own_pid = os.getpid()
    try:
        _run(sys.argv[1:])
    except BaseException as error:
        failed = not isinstance(error, SystemExit) or error.code not in (None, 0)
        if failed and os.getpid() == own_pid:
            _record(error)
        raise
