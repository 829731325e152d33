"""Scaling benchmarks for model training on SLURM clusters.

The public names are imported on first use, so that the command line starts quickly and a rank
loads nothing of the scheduler.
"""

from __future__ import annotations

from hpcbench.errors import HpcbenchError, InputError

TYPE_CHECKING = False  # every Python of a job imports this, and `typing` takes milliseconds
if TYPE_CHECKING:
    from typing import Any

    from hpcbench.analysis.request.api import request as request
    from hpcbench.campaign.cancel import cancel as cancel
    from hpcbench.campaign.check import check as check
    from hpcbench.campaign.export import export_wandb as export_wandb
    from hpcbench.campaign.init import init as init
    from hpcbench.campaign.logs import logs as logs
    from hpcbench.campaign.plan import plan as plan
    from hpcbench.campaign.resubmit import resubmit as resubmit
    from hpcbench.campaign.status import status as status
    from hpcbench.campaign.submit import submit as submit
    from hpcbench.campaign.tune import tune as tune
    from hpcbench.recorder import Recorder as Recorder
    from hpcbench.spec.loading import load_spec as load_spec
    from hpcbench.workloads.prepare import prepare as prepare
    from hpcbench.workloads.profile import profile as profile

__version__ = "0.3.0"

_HOMES = {
    "cancel": "hpcbench.campaign.cancel",
    "check": "hpcbench.campaign.check",
    "export_wandb": "hpcbench.campaign.export",
    "init": "hpcbench.campaign.init",
    "load_spec": "hpcbench.spec.loading",
    "logs": "hpcbench.campaign.logs",
    "plan": "hpcbench.campaign.plan",
    "prepare": "hpcbench.workloads.prepare",
    "profile": "hpcbench.workloads.profile",
    "Recorder": "hpcbench.recorder",
    "request": "hpcbench.analysis.request.api",
    "resubmit": "hpcbench.campaign.resubmit",
    "status": "hpcbench.campaign.status",
    "submit": "hpcbench.campaign.submit",
    "tune": "hpcbench.campaign.tune",
}
__all__ = ["HpcbenchError", "InputError", "__version__"]
__all__.extend(_HOMES)


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name in ("analysis", "callback"):
        return import_module(f"hpcbench.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'hpcbench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "analysis", "callback"])
