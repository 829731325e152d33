"""What every reader produces: measurements, each with the set-up that names its series."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hpcbench.analysis.loss.step import Step
from hpcbench.analysis.machine import CPU_RANKS as CPU_RANKS
from hpcbench.analysis.machine import GPUS as GPUS
from hpcbench.analysis.machine import UNKNOWN, Machine
from hpcbench.analysis.metrics import NOTHING_MEASURED, RunMetrics
from hpcbench.analysis.timing import METHODS, Method, Timing
from hpcbench.errors import InputError
from hpcbench.findings import Finding
from hpcbench.probe.records import Exchange, Operator
from hpcbench.spec import Scaling
from hpcbench.store.folder import Attempt, Campaign
from hpcbench.store.identity import PROGRAM_KEYS, Traits, displayed

_STEPS = {
    *("it", "its", "iter", "iters", "iteration", "iterations", "step", "steps", "timesteps"),
    *("batch", "batches", "updates"),
}
_SIMULATED_TIME = {"fs", "ps", "ns", "us", "μs", "tau", "days", "years"}
MAX_SIZE = 10**9
SMALLEST, LARGEST = 1e-15, 1e21
"""A time or a rate outside these bounds is no measurement."""


@dataclass(frozen=True, slots=True)
class Rate:
    """The unit of a throughput."""

    label: str
    work: str | None = None
    """What is counted, where known."""
    period_s: float = 1.0

    @property
    def counts_steps(self) -> bool:
        return (self.work or "").lower() in _STEPS


SAMPLES = Rate("samples/s", "samples")
TOKENS = Rate("tokens/s", "tokens")


@dataclass(frozen=True, slots=True)
class Setup:
    """Everything about a measurement but its size. Equal set-ups form a series."""

    scaling: Scaling | None
    unit: str
    """What the size counts, in the plural."""
    timing: Timing
    rate: Rate | None
    """None where only a time was measured."""
    cpus_per_gpu: int | None = None
    identity: Traits = field(default=(), repr=False)
    """The settings as given, credentials included. Show `traits` instead."""
    observed: Traits = ()
    """Traits that a run may fail to record, as a script that loads torch only for 2 ranks does."""
    named: tuple[str, ...] = field(default=(), compare=False)
    """The traits that the user chose to vary, which a label always shows."""
    asked_scaling: Scaling | None = field(default=None, compare=False)
    """What the spec said, if the batches that were seen say otherwise."""

    @property
    def method(self) -> Method:
        return METHODS[self.timing]

    @property
    def is_program(self) -> bool:
        """Whether the spec names a user's script, module or command."""
        return any(key in PROGRAM_KEYS for key, _ in self.identity)

    @property
    def is_built_in(self) -> bool:
        """Whether hpcbench's own training code was timed, and not the user's."""
        return self.method.is_verified and not self.is_program

    @property
    def work_grows(self) -> bool:
        """Whether what was timed or counted, such as a step, holds more work at a larger size."""
        rate = self.rate
        steps = rate is None or rate.counts_steps or rate.work in _SIMULATED_TIME
        return self.scaling == "weak" and steps

    @property
    def traits(self) -> Traits:
        if self.method.is_table:  # The user wrote it to be read.
            return self.identity
        return displayed(self.identity, self.named)

    @property
    def global_batch(self) -> int | None:
        """The samples in a step, where strong scaling keeps a known number of them."""
        batch = dict(self.identity).get("batch.global", "")
        return int(batch) if self.scaling == "strong" and batch.isdecimal() else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Repeat:
    """One repeat of one point."""

    setup: Setup
    name: str
    """The campaign's, folder's or table's name."""
    source: str
    """Which run, file or row it is, without the path to the files."""
    fingerprint: str
    """Equal for copies of one measurement."""
    size: int
    nodes: int | None = None
    cores: int | None = None
    per_node: int | None = None
    """The size that fills a node."""
    throughput: float | None = None
    time_s: float | None = None
    metrics: RunMetrics = field(default_factory=lambda: NOTHING_MEASURED)
    warnings: tuple[Finding, ...] = ()
    operators: tuple[Operator, ...] = ()
    environment: Traits = ()
    """Software versions and hardware."""
    parallel: str | None = None
    layout: tuple[tuple[str, int | None], ...] = ()
    """The degrees of parallelism that the run saw, by name."""
    exchanges: tuple[Exchange, ...] = ()
    step: Step | None = None
    job_id: str | None = None
    finished: str | None = None
    machine: Machine = UNKNOWN
    campaign: Campaign | None = None
    attempt: Attempt | None = None

    @property
    def replicas(self) -> int:
        """The ranks that get different data; all of them, unless the run says otherwise."""
        return (self.step and self.step.replicas) or self.size

    @property
    def batch(self) -> float | None:
        """The samples or tokens in a step, where hpcbench's own result gives them."""
        timed = self.setup.method.counts_steps and self.setup.rate in (SAMPLES, TOKENS)
        return self.throughput * self.time_s if timed and self.throughput and self.time_s else None

    @property
    def cost(self) -> float:
        """Time per unit of work. Repeats are averaged in this, never as rates or ratios."""
        time_s = self.time_s if self.throughput is None else 1 / self.throughput
        assert time_s is not None
        return time_s / self.size if self.setup.work_grows else time_s


@dataclass(frozen=True, slots=True)
class Omission:
    """A run, attempt, file or row that gave no measurement."""

    source: str
    reason: str
    job_id: str | None = None


@dataclass(frozen=True, slots=True)
class ColumnUse:
    """What a table's column was taken for."""

    source: str
    heading: str
    use: str


@dataclass
class ReadResults:
    """What was read, and what was not."""

    measurements: list[Repeat] = field(default_factory=list)
    excluded: list[Omission] = field(default_factory=list)
    superseded: list[Omission] = field(default_factory=list)
    """Attempts that gave way to another attempt at the same run."""
    kept_out: list[Finding] = field(default_factory=list)
    """The reasons for those of `excluded` that are done, but whose speed is probably wrong."""
    assumptions: list[str] = field(default_factory=list)
    columns: list[ColumnUse] = field(default_factory=list)

    def extend(self, other: "ReadResults") -> None:
        self.measurements += other.measurements
        self.excluded += other.excluded
        self.superseded += other.superseded
        self.kept_out += other.kept_out
        self.assumptions += other.assumptions
        self.columns += other.columns


class OptionError(InputError):
    """A value cannot be used. It may have come as a flag of `analyze`, or as a proposal's key.

    In `remedy`, `{dashes}` goes before the name of any other option.
    """

    def __init__(self, option: str | None, problem: str, remedy: str = "") -> None:
        self.option, self.problem, self.remedy = option, problem, remedy
        reason = self.reason(dashes="--")
        super().__init__(f"--{option}: {reason}" if option else reason)

    def reason(self, dashes: str = "") -> str:
        if not self.remedy:
            return self.problem
        return f"{self.problem}; {self.remedy.format(dashes=dashes)}"


def usable(value: object) -> float | None:
    """`value` if it can be a time or a rate."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if SMALLEST < value < LARGEST else None
    return None


def distinct_values(records: Iterable[Traits]) -> dict[str, list[str]]:
    """The different values of each key."""
    values: dict[str, list[str]] = {}
    for key, value in dict.fromkeys(pair for record in dict.fromkeys(records) for pair in record):
        values.setdefault(key, []).append(value)
    return values
