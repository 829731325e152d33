"""Makes `hpcbench` importable in any Python of a job, guards the user's files in it, and starts the
probe when torch is imported.

Every Python process of the job imports this, so it imports as little as it can. As a script, it
runs the `main` of one of hpcbench's modules, even where PYTHONPATH has been replaced:

    python _hpcbench_start.py MODULE [ARG ...]
"""

import os
import sys

_SETTINGS_VARIABLE = "_HPCBENCH_PROBE"
_GUARD_VARIABLE = "_HPCBENCH_GUARD"
_PLACE_VARIABLE = "_HPCBENCH_PLACE"


class _Finder:
    def __init__(self) -> None:
        self.awaits_torch = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name == "hpcbench":
            from importlib.machinery import PathFinder

            # The release that launched the job, whichever is installed here. Nothing else in its
            # environment becomes visible, so the user's own packages stay as they are.
            return PathFinder.find_spec(name, [__file__.rsplit("/", 4)[0]])
        if name == "torch" and self.awaits_torch:
            self.start_probe()
            from importlib.util import find_spec

            return find_spec(name)  # again, now through the probe's own finder
        return None

    def start_probe(self) -> None:
        self.awaits_torch = False
        if os.environ.get(_SETTINGS_VARIABLE):
            from hpcbench.probe.attach import session

            session.start()


def _run_module() -> None:
    from importlib import import_module

    here = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != here]
    del sys.argv[0]
    import_module(sys.argv[0]).main()


if __name__ != "__main__" or "_hpcbench_start" not in sys.modules:
    _finder = _Finder()
    sys.meta_path.insert(0, _finder)  # type: ignore[arg-type]
    if os.environ.get(_GUARD_VARIABLE):
        from hpcbench.probe import guard

        guard.start()
    if os.environ.get(_PLACE_VARIABLE):
        from hpcbench.probe.job_script import launchers

        launchers.hold_to_size()
    if "torch" in sys.modules:  # a .pth file has imported it
        _finder.start_probe()
if __name__ == "__main__":
    _run_module()
