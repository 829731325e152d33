"""`hpcbench profile`: the parameters, FLOPs and memory of one step on one device."""

import os

import torch

from hpcbench.errors import SettingError
from hpcbench.spec import Spec
from hpcbench.spec.loading import as_spec
from hpcbench.spec.workload import Workload
from hpcbench.workloads.compatibility import check_workload
from hpcbench.workloads.profiling.step_profile import Profile, profile_step


def profile(spec: Spec | str | os.PathLike[str], *, estimate: bool = False) -> Profile:
    """Profile one micro-batch of `batch.per_device` samples of full length.

    With `estimate` nothing runs and no weights are made. Either way the model's config is all
    that is downloaded, as neither the weights' values nor the text change these figures.
    """
    spec = as_spec(spec)
    with spec.locating():
        workload = _on_this_machine(spec.workload, estimate=estimate)
        return profile_step(workload, spec.batch, spec.cache_folder, estimate=estimate)


def _on_this_machine(workload: Workload, *, estimate: bool) -> Workload:
    if not workload.built_in:
        key = next(key for key in ("script", "module", "command") if getattr(workload, key))
        raise SettingError(
            f"workload.{key}",
            "profile needs a model, and cannot look inside your own program",
        )
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    workload = workload.on("cuda" if estimate else next(filter(present.get, present)))
    check_workload(workload, None)
    if not (estimate or present[workload.device]):
        raise SettingError(
            "workload.device", f"this machine has no {workload.device} device; use --estimate"
        )
    return workload
