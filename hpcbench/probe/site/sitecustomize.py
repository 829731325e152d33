"""Python imports this as it starts. It installs the probe's import hook, and then steps aside.

A job may start any Python, also one too old for the probe, so the syntax here suits them all.
"""

import sys


def _run_hidden_sitecustomize():  # type: () -> None
    """The environment may have a sitecustomize of its own, as Debian has, which this one hides."""
    folder = __file__.rpartition("/")[0]
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


if sys.version_info >= (3, 9):  # noqa: UP036
    __import__("_hpcbench_start")
_run_hidden_sitecustomize()
