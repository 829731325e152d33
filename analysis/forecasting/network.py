"""A forecast from what the runs measured: a step is compute, plus the exchange it cannot hide.

The largest run gives the time of its collectives between nodes, or else the all-reduce's bandwidth
and latency. What the step lost to them gives the share that was hidden. A larger job exchanges for
longer, and no more can be hidden than the compute beside it lasts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpcbench.analysis.forecasting import collectives
from hpcbench.analysis.forecasting.loss import Loss
from hpcbench.analysis.measurements import CPU_RANKS, Setup
from hpcbench.analysis.points import Point
from hpcbench.spec import BatchSpec
from hpcbench.spec.grid import split_batch

_BUCKET_BYTES = 25 * 2**20
"""DDP's default: each bucket is an all-reduce of its own, and pays the latency."""
_PROBE_MAX_BYTES = 2**30
_CONGESTION = 0.15
"""For the band: how much longer the exchange may get with each doubling, as links are shared."""
_STRAGGLERS = 0.03
"""For the band: the share of a step that each doubling may lose to its slowest rank."""
_SMALL_BATCH = 0.15
"""For the band: how much slower a sample may get with each halving of the micro-batch."""


def applies(setup: Setup, points: Sequence[Point]) -> bool:
    """Whether the largest point spans nodes, and recorded all that the model needs."""
    last = points[-1]
    has_bandwidth = last.metrics.allreduce_bytes_per_s and _gradient_bytes(last)
    return bool(
        len(points) > 1
        and setup.method.is_verified
        and setup.scaling
        and (last.nodes or 1) > 1
        and all(point.time_s for point in points)
        and (collectives.are_timed(last) or (has_bandwidth and _is_data_parallel(last)))
        and (last.metrics.comm_s is not None or points[0].size == 1)
    )


def loss(setup: Setup, points: Sequence[Point], size: int) -> Loss:
    """The loss from the largest point to `size`. The model must apply."""
    last, model = points[-1], _Model(setup, points)
    doublings = math.log2(size / last.size)
    # How wrong the model was about the largest point, from those before it.
    miss = 0.0
    if applies(setup, points[:-1]):
        before = _Model(setup, points[:-1]).step_s(last.size)
        miss = math.log(_step_s(last) / before) / max(1, math.log2(last.size / points[-2].size))

    def growth(step_s: float) -> float:
        work = size / last.size if setup.scaling == "strong" else 1
        return math.log(step_s / _step_s(last) * work)

    expected = growth(model.step_s(size))
    most = growth(model.step_s(size, pessimistic=True)) + (_STRAGGLERS + max(0, miss)) * doublings
    least = expected * 0.75 + (min(0, miss) - 0.01) * doublings
    return Loss(max(0, expected + miss / 2 * doublings), min(least, expected), max(most, 0))


@dataclass(frozen=True)
class _Model:
    """The step time at any size, which is exact at the largest measured one."""

    setup: Setup
    points: Sequence[Point]

    def step_s(self, size: int, *, pessimistic: bool = False) -> float:
        last = self.points[-1]
        compute, known_compute = self._compute_s(size, pessimistic), self._own_s(last)
        exchange, known_exchange = self._exchange_s(size), self._exchange_s(last.size)
        exposed = max(0, _step_s(last) - known_compute) / known_exchange
        # Under DDP, only the last micro-batch's backward pass can hide anything.
        cover, known_cover = (self._cover_s(n) for n in (size, last.size))
        if pessimistic:
            exchange *= (size / last.size) ** math.log2(1 + _CONGESTION)
        hidden = known_exchange if pessimistic else max(known_exchange, known_cover)
        hidden *= max(0, 1 - exposed) * cover / known_cover
        return compute + max(exposed * exchange, exchange - hidden)

    @property
    def _parallel(self) -> str:
        seen = self.points[-1].measurements[0]
        return "fsdp" if collectives.gathers_between_nodes(seen) else seen.parallel or "ddp"

    def _own_s(self, point: Point) -> float:
        """A measured step without the communication that grows with the job."""
        first, last = self.points[0], self.points[-1]
        if self._parallel == "hsdp" and self.setup.scaling == "weak":
            # The exchange inside a node stays as it is on one full node.
            full = point.size // (point.nodes or 1)
            if one_node := [p for p in self.points if p.size == full]:
                return min(_step_s(one_node[0]), _step_s(point))
        if point.metrics.comm_s is not None:
            growing_s = point.metrics.comm_s * collectives.growing_share(point, last)
            return max(_step_s(point) - growing_s, 1e-3 * _step_s(point))
        share = first.size / point.size if self.setup.scaling == "strong" else 1
        return min(_step_s(first) * share, _step_s(point))

    def _compute_s(self, size: int, pessimistic: bool = False) -> float:
        """In strong scaling, a fixed part and a part that shrinks with a rank's samples."""
        before, last = self.points[-2:]
        own = self._own_s(last)
        if self.setup.scaling == "weak":
            return own
        shrinking = (self._own_s(before) - own) / (last.size / before.size - 1)
        shrinking = min(max(shrinking, 0), own)
        smaller = self._split(last.size)[0] / self._split(size)[0]
        slowdown = max(1, smaller) ** math.log2(1 + _SMALL_BATCH) if pessimistic else 1
        return own - shrinking + shrinking * last.size / size * slowdown

    def _split(self, size: int) -> tuple[int, int]:
        """The micro-batch and the number of them in a step, as a run of this size would have."""
        traits = dict(self.setup.identity)
        per_device = int(traits.get("batch.per_device", 1))
        seen = self.points[-1].measurements[0]
        # A job that is one replica grows by splitting that further.
        replicas = max(size * seen.replicas // seen.size, 1) if seen.replicas > 1 else 1
        if (total := self.setup.global_batch) is None or total % replicas:
            return per_device, int(traits.get("batch.grad_accum", 1))
        batch = BatchSpec.model_construct(per_device=per_device, global_=total)
        return split_batch(batch, "strong", replicas, (replicas,))

    def _cover_s(self, size: int) -> float:
        """The compute that can run beside the exchange."""
        if self._parallel == "fsdp":
            return self._compute_s(size)
        return 2 / 3 * self._compute_s(size) / self._split(size)[1]

    def _exchange_s(self, size: int) -> float:
        last = self.points[-1]
        passes = self._split(size)[1] / self._split(last.size)[1]
        if collectives.are_timed(last):
            return collectives.growing_s(last, size, passes)
        return self._from_bandwidth_s(size) * (passes if self._parallel == "fsdp" else 1)

    def _from_bandwidth_s(self, size: int) -> float:
        """For runs that did not time their collectives: those that DDP or FSDP would make."""
        last = self.points[-1]
        per_node = last.size / (last.nodes or 1)
        gradients = _gradient_bytes(last)
        probed = min(gradients, _PROBE_MAX_BYTES)
        bandwidth = last.metrics.allreduce_bytes_per_s
        assert bandwidth  # The model applies only with one.
        probe_s = probed * 2 * (1 - 1 / last.size) / bandwidth
        latency_s = min(last.metrics.allreduce_latency_s or 0, probe_s / 2)
        transfer_s = (probe_s - latency_s) * gradients / probed
        # Gloo and FSDP pass data round one ring of ranks. NCCL's trees, and HSDP, reduce inside a
        # node first, so two nodes exchange half as much each as very many do.
        ring = self._parallel == "fsdp" or (
            self.setup.unit == CPU_RANKS and self._parallel == "ddp"
        )
        known, peers = (n if ring else n / per_node for n in (last.size, size))
        hops = (peers - 1) / (known - 1) if ring else math.log2(peers) / math.log2(known)
        between = [each for each in last.measurements[0].exchanges if each.nodes > 1]
        sharded = self._parallel == "fsdp"
        # As all-reduces of the gradients. For each micro-batch, FSDP gathers the weights twice and
        # scatters the gradients, each at half of that cost.
        rounds = 1.5 * self._split(last.size)[1] if sharded else 1
        calls = sum(each.calls for each in between) or rounds * math.ceil(gradients / _BUCKET_BYTES)
        waits_s = latency_s * calls
        moves_s = transfer_s * rounds
        return moves_s * (1 - 1 / peers) / (1 - 1 / known) + waits_s * hops


def _is_data_parallel(point: Point) -> bool:
    return point.measurements[0].replicas == point.size


def _gradient_bytes(point: Point) -> float:
    return point.metrics.gradient_bytes or 4 * (point.metrics.trainable_parameters or 0)


def _step_s(point: Point) -> float:
    assert point.time_s is not None
    return point.time_s
