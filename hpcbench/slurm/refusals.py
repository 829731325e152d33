"""Which of the spec's keys gets a job past a site that refuses how it asks for resources."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from hpcbench.slurm.planning import Array
from hpcbench.spec.slurm import Slurm

_MEMORY_REQUESTS = ("mem", "mem-per-cpu", "mem-per-gpu")
_GPU_REQUESTS = ("gres", "gpus-per-node")
"""Neither has `none`: sbatch would take that job because it asks for less, not in another way."""


def remedy(array: Array, refusal: str, is_accepted: Callable[[Array], bool]) -> str:
    """A sentence on what to change. Sites word refusals freely, so other spellings are tried."""
    slurm = array.slurm
    for changes in sorted(_other_spellings(array), key=len):
        if is_accepted(_with(array, slurm.model_copy(update=changes))):
            flags = " ".join(f"--set slurm.{key}={value}" for key, value in changes.items())
            return f"It accepts the same jobs with `{flags}`."
    if re.search(r"(?i)\bmem(ory)?\b", refusal):
        return (
            "slurm.mem or slurm.mem_per_gpu sets the memory, and slurm.memory_request the option "
            "that asks for it. Where a site takes no such request, set both amounts to null."
        )
    if re.search(r"(?i)\bgres\b|generic resource|--gpus|gpu.type|type of gpu", refusal):
        return (
            "slurm.gpu_type names the GPUs' type, and slurm.gpu_request the option that asks for "
            "them: `none` where GPUs come with the node."
        )
    return "Check the spec's slurm section against `hpcbench plan --scripts`."


def _other_spellings(array: Array) -> Iterator[dict[str, str]]:
    """The changes to the `slurm` section that ask for the same GPUs and memory."""
    slurm = array.slurm
    asks_for_memory = array.resources.memory_mb is not None and slurm.memory_request != "none"
    memory_requests = _MEMORY_REQUESTS if asks_for_memory else [slurm.memory_request]
    gpu_requests = _GPU_REQUESTS if slurm.gpu_request != "none" else [slurm.gpu_request]
    for memory, gpus in product(memory_requests, gpu_requests):
        keys = {"memory_request": memory, "gpu_request": gpus}
        changes = {key: value for key, value in keys.items() if value != getattr(slurm, key)}
        if changes:
            yield changes


def _with(array: Array, slurm: Slurm) -> Array:
    jobs = tuple(job.model_copy(update={"slurm": slurm}) for job in array.elements[0])
    return replace(array, elements=(jobs,))
