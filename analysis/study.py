"""A study: every series that was read, the one that leads the summary, and what each costs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hpcbench.analysis import caveats
from hpcbench.analysis.budget import Budget, Cost, Unit, budget_estimates, cost_of
from hpcbench.analysis.estimate import Estimate
from hpcbench.analysis.forecasting.speed import Speed, speed_at
from hpcbench.analysis.measurements import OptionError, ReadResults
from hpcbench.analysis.recommendation import Curve, cheapest, curve, on_slow_network
from hpcbench.analysis.series import Family, Series
from hpcbench.errors import InputError
from hpcbench.findings import Finding


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """What reports and comparisons are made from."""

    paths: Sequence[Path]
    inputs: ReadResults
    families: Sequence[Family]
    headline: Series
    """The series that a report's summary and request describe."""
    request: Budget | None
    gpus: int | None = None
    """The production size, if the user chose it."""
    unit: Unit | None = None

    @cached_property
    def series(self) -> list[Series]:
        return [series for family in self.families for series in family.members]

    @cached_property
    def leads(self) -> list[Series]:
        """One series of each family: the headline first, then those with the recommended cores."""
        others = [family.lead for family in self.families if self.headline not in family.members]
        return [self.headline, *others]

    @property
    def variants(self) -> list[Series]:
        """The headline, and the leading series that differ from it only in their settings."""
        return [series for series in self.leads if _kind(series) == _kind(self.headline)]

    def family_of(self, series: Series) -> Family:
        return next(family for family in self.families if series in family.members)

    def planned(self, series: Series) -> Speed | None:
        """The production size: the user's, or else the recommended one, if there is any."""
        with suppress(InputError):
            if self.gpus or series.choice.chosen:
                return speed_at(series, self.gpus or series.recommended.size)
        return None

    @cached_property
    def estimates(self) -> dict[Series, list[Estimate]]:
        """The hours at each size, for each series whose budget can be known in the unit asked."""
        found: dict[Series, list[Estimate]] = {}
        if self.request is None:
            return found
        for series in self.series:
            gpus = self.gpus if self.planned(series) else None
            with suppress(InputError):
                found[series] = checked_estimates(series, self.request, gpus, self.unit)
        return found

    def costs(self, series: Series, *, as_billed: bool = True) -> list[Cost]:
        """The series' budget, if it has one. Text asks for what the site bills; data does not."""
        if self.request is None:
            return []
        return [
            cost_of(estimate, self.request.margin, self.unit, as_billed=as_billed)
            for estimate in self.estimates.get(series, [])
        ]

    def chosen_cost(self, series: Series) -> Cost | None:
        """The budget at the series' production size, as it is requested."""
        plan = self.planned(series)
        return next((cost for cost in self.costs(series) if plan and cost.size == plan.size), None)

    @cached_property
    def findings(self) -> list[Finding]:
        """What a reader must know before relying on the figures, in any form of output."""
        series, plan = self.headline, self.planned(self.headline)
        found = caveats.slow_networks(self.series, series)
        if plan and self.gpus:
            found += caveats.of_size(plan)
        if self.chosen_cost(series):
            found += caveats.of_code(series)
        found += caveats.of_study(self.inputs, self.series, series)
        if self.request:
            found += caveats.of_budget(series, self.request, self.gpus, self.estimates[series])
        return found

    def findings_of(self, check: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.check == check]

    @property
    def caveats(self) -> list[str]:
        """The findings as sentences, less those that a summary shows in a place of their own."""
        return [str(each) for each in self.findings if each.check not in caveats.SHOWN_APART]


def checked_estimates(
    series: Series, budget: Budget, gpus: int | None, unit: Unit | None
) -> list[Estimate]:
    """Raises `InputError` if the budget cannot be known, or not in `unit`."""
    estimates = budget_estimates(series, budget, gpus)
    for estimate in estimates:
        cost_of(estimate, budget.margin, unit, as_billed=False)
    return estimates


def choose_headline(
    families: Sequence[Family], number: int | None, check: Callable[[Series], None]
) -> Series:
    """The series asked for, or else the fastest variant of the best measured kind.

    Verified series come first, then those with the most sizes. One for which `check` raises
    `InputError`, that supports no recommendation, or that ran over a slow network, gives way.
    """
    candidates = [family.lead for family in families]
    if number is not None:
        every = [series for family in families for series in family.members]
        if not 1 <= number <= len(every):
            raise OptionError("series", f"there is no series {number}; give 1 to {len(every)}")
        candidates = [every[number - 1]]
    candidates.sort(key=lambda series: (not series.setup.method.is_verified, -len(series.points)))
    usable, errors = [], []
    for series in candidates:
        try:
            check(series)
            usable.append(series)
        except InputError as error:
            errors.append(error)
    if not usable:
        raise errors[0]
    best_kind = _kind(usable[0])
    return _fastest([series for series in usable if _kind(series) == best_kind])


def _fastest(variants: Sequence[Series]) -> Series:
    variants = [series for series in variants if series.choice.chosen] or variants
    slow = [series for series in variants if any(map(on_slow_network, series.points))]
    if slow:
        sound = [series for series in variants if series not in slow and len(series.points) > 1]
        variants = sound or variants
    return variants[cheapest(variant_curves(variants))]


def variant_curves(variants: Sequence[Series]) -> list[Curve]:
    """In tokens where all count them, since a variant's samples may be longer."""
    in_tokens = all(series.counts_tokens for series in variants)
    return [curve(series.points, in_tokens=in_tokens) for series in variants]


def _kind(series: Series) -> tuple[object, ...]:
    setup = series.setup
    return series.name, setup.scaling, setup.unit, setup.rate, setup.timing
