"""Step times with a known mean, and the stopping rule played through on them."""

import math
import random
from dataclasses import dataclass
from statistics import fmean

from hpcbench.launch.probe_settings import stop_rule
from hpcbench.probe.stopping import StepHistory, decide


@dataclass(frozen=True)
class Shape:
    """Sizes are fractions of the undisturbed step."""

    step_s: float = 0.25
    noise: float = 0.03
    correlation: float = 0.0
    spike_rate: float = 0.0
    spike: float = 0.0
    warmup: float = 0.0
    """The excess at the start, which fades by a factor of e every `warmup_steps`."""
    warmup_steps: float = 1.0

    @property
    def mean_s(self):
        return self.step_s * (1 + self.spike_rate * self.spike)

    def times(self, seed):
        draw = random.Random(seed)
        wander, step = draw.gauss(0, self.noise), 0
        while True:
            fresh = draw.gauss(0, self.noise * math.sqrt(1 - self.correlation**2))
            wander = self.correlation * wander + fresh
            excess = self.warmup * math.exp(-step / self.warmup_steps) + 20 * (step == 0)
            spike = self.spike * (draw.random() < self.spike_rate)
            yield self.step_s * max(0.1, 1 + wander + excess + spike)
            step += 1


SHAPES = {
    "steady": Shape(noise=0.01),
    "noisy": Shape(noise=0.1),
    "slow warm-up": Shape(warmup=1.0, warmup_steps=15),
    "correlated": Shape(noise=0.04, correlation=0.9),
    "spikes": Shape(spike_rate=0.03, spike=1.0),
    "all at once": Shape(
        noise=0.04, correlation=0.7, spike_rate=0.02, spike=1.0, warmup=0.5, warmup_steps=5
    ),
    "slow steps": Shape(step_s=3.0, noise=0.02, correlation=0.3, warmup=0.3),
}


def play(measure, source, *, limit_s=math.inf, **known):
    """The order that ends the window, and all steps until then."""
    rule, times, next_check = stop_rule(measure), [], 1
    for seconds in source:
        times.append(seconds)
        if len(times) >= next_check:
            now = StepHistory(len(times), times, time_left_s=limit_s - sum(times), **known)
            order = decide(rule, now)
            if order.stopped_by:
                return order, times
            next_check = order.next_check
    raise AssertionError("it never stopped")


def trials(measure, shape, count):
    """For each seed: the estimate's relative error, the steps that it took, and why it stopped."""
    for seed in range(count):
        order, times = play(measure, shape.times(seed))
        yield fmean(times[order.warmup :]) / shape.mean_s - 1, len(times), order.stopped_by
