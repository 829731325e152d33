"""Signs that a rank is still warming up: compilation, allocator growth and fp16 overflow."""

from __future__ import annotations

from hpcbench.probe.sensors.devices import Device
from hpcbench.probe.sensors.environment import compile_seconds
from hpcbench.probe.timeline import StepSeries

_GROWTH_STEPS = 200
_LOSS_SCALE_STEPS = 40


class WarmupSigns:
    def __init__(self) -> None:
        self._compile_s, self._reserved_bytes = 0.0, 0

    def floor(self, steps: int, series: StepSeries, device: Device | None) -> int:
        """The least number of warm-up steps, given what has happened since the last call."""
        compile_s = compile_seconds() or 0.0
        reserved_bytes = device.reserved_bytes() if device else 0
        grew = compile_s > self._compile_s or reserved_bytes > 1.02 * self._reserved_bytes
        self._compile_s, self._reserved_bytes = compile_s, reserved_bytes
        # The first update that is not skipped still has the optimizer's state to build.
        early = enumerate(series.skipped[:_LOSS_SCALE_STEPS], 2)
        after_overflow = max((step for step, skipped in early if skipped), default=0)
        return max(after_overflow, steps if grew and steps <= _GROWTH_STEPS else 0)
