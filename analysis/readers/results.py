"""A measurement from one of hpcbench's own results."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache

from hpcbench.analysis.loss.step import Step
from hpcbench.analysis.measurements import (
    CPU_RANKS,
    GPUS,
    Repeat,
    Setup,
)
from hpcbench.analysis.metrics import RunMetrics
from hpcbench.analysis.readers.speed import speed_of
from hpcbench.analysis.timing import METHODS
from hpcbench.errors import InputError
from hpcbench.findings import Finding
from hpcbench.spec.disclosure import shown_finding
from hpcbench.store.identity import (
    CHANGED,
    Traits,
    as_traits,
    asked_traits,
    displayed,
    observed_traits,
)
from hpcbench.store.result import Result
from hpcbench.text import number, one_line

TOP_OPERATORS = 10


def measurement_of(result: Result, source: str, cluster: Traits = ()) -> Repeat:
    """Raises `InputError`, with the reason alone, for a result whose figures must not be used."""
    settings = {"workload": result.asked.workload}
    if result.invalid:
        reasons = [str(shown_finding(each, settings)) for each in result.invalid]
        raise InputError(f"invalid: {'; '.join(reasons)}")
    if result.kept_out:
        reasons = [str(shown_finding(each, settings)) for each in result.kept_out]
        raise InputError(f"kept out: {'; '.join(reasons)}")
    run, observed = result.asked.run, result.observed
    if observed.world_size not in (None, run.gpus):
        raise InputError(f"invalid: ran on {observed.world_size} ranks, not {run.gpus}")
    output = result.asked.workload.get("output") if METHODS[result.timing].is_printed else None
    rate, throughput, time_s = speed_of(result.metrics, output or {})
    if (throughput is None and time_s is None) or min(run.gpus, run.nodes) < 1:
        raise InputError("its result holds no throughput and no time")
    device = observed.device or result.asked.workload.get("device")
    setup = Setup(
        scaling=run.scaling,
        unit=CPU_RANKS if device == "cpu" else GPUS,
        timing=result.timing,
        rate=rate,
        cpus_per_gpu=run.cpus_per_gpu,
        identity=_shared((*asked_traits(result), *cluster)),
        observed=_shared(observed_traits(result)),
        named=(*(key.removeprefix("workload.") for key in run.vary), CHANGED),
    )
    identity = result.model_dump_json(include={"asked", "metrics", "job_id", "finished"})
    return Repeat(
        setup=setup,
        name=one_line(result.asked.campaign),
        source=source,
        fingerprint=hashlib.sha256(identity.encode()).hexdigest(),
        size=run.gpus,
        nodes=run.nodes,
        cores=run.gpus * run.cpus_per_gpu,
        per_node=run.ranks_per_node if run.nodes > 1 else None,
        throughput=throughput,
        time_s=time_s,
        metrics=RunMetrics.of(result),
        warnings=(
            *(shown_finding(each, settings) for each in result.warnings),
            *_straggler(result),
        ),
        operators=tuple(result.operators[:TOP_OPERATORS]),
        environment=displayed(tuple(_environment(result))),
        parallel=observed.parallel or result.asked.workload.get("parallel"),
        layout=tuple((observed.layout or {}).items()),
        exchanges=tuple(result.exchanges),
        step=Step.of(result),
        job_id=result.job_id,
        finished=result.finished,
    )


@lru_cache(maxsize=4096)
def _shared(value: Traits) -> Traits:
    """One copy of what thousands of results have in common."""
    return value


def _straggler(result: Result) -> list[Finding]:
    slow = result.straggler
    if slow is None or any(finding.check == "straggler" for finding in result.warnings):
        return []
    delay = number(1000 * slow.delay_s, 3)
    message = f"rank {slow.rank} on {slow.host} keeps the others waiting {delay} ms a step"
    return [Finding(check="straggler", message=message)]


def _environment(result: Result) -> Iterator[tuple[str, str]]:
    hardware = {"device name": result.observed.device_name, **result.hardware}
    for key, value in hardware.items():
        if key.endswith("_bytes") and isinstance(value, int):
            yield f"hardware.{key.removesuffix('_bytes')}", f"{number(value / 2**30, 2)} GiB"
        elif key == "device name" or value != hardware["device name"]:
            yield from as_traits({key: value}, "hardware.")
    if (network := result.observed.network) and network.transport:
        interface = f" on {network.interface}" if network.interface else ""
        yield "hardware.network", f"{network.transport}{interface}"
    yield from as_traits(result.versions, "software.")
    yield from (("software.optimizations", name) for name in result.optimizations)
