"""What a request rests on, in words: what was measured, and what is assumed."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from hpcbench.analysis.estimate import Item
from hpcbench.analysis.formatting import about, duration, rounded_up
from hpcbench.analysis.job_chain import advised_interval
from hpcbench.analysis.request.costing import ExperimentCost, Proposal
from hpcbench.analysis.series import grouped
from hpcbench.text import capital, counted, listing, percent, short_number

Rows = Sequence[ExperimentCost]
NOTABLE_PAUSES = 0.0005
"""A smaller share of the training time would be shown as 0.0%."""


def names(rows: Iterable[ExperimentCost], most: int = 6) -> str:
    return listing((row.name for row in rows), most)


def statement(proposal: Proposal) -> str:
    """The request, the same in other units, and its range."""
    machine, rows = proposal.machine, proposal.experiments
    where = f" on {machine.name}" if machine.name else ""
    runs = counted(sum(row.runs for row in rows), "run")
    runs += f" in {len(rows)} experiments" if len(rows) > 1 else ""
    request = f"We request {rounded_up(proposal.request)} {proposal.unit}{where} for {runs}."
    return " ".join(filter(None, [request, _in_other_units(proposal), _range(proposal)]))


def _in_other_units(proposal: Proposal) -> str | None:
    held = {"GPU-hours": proposal.total("gpu_hours"), "node-hours": proposal.total("node_hours")}
    others = [f"{rounded_up(v)} {name}" for name, v in held.items() if v and name != proposal.unit]
    clauses = [f"use {' or '.join(others)}"] if others else []
    billed, unit = proposal.total("billed"), proposal.machine.billing.unit
    if billed and proposal.measure != "billed" and not math.isclose(billed, held.get(unit) or 0):
        clauses.append(f"are billed as {rounded_up(billed)} {unit}")
    return f"The jobs {', and '.join(clauses)}." if clauses else None


def _range(proposal: Proposal) -> str | None:
    if (bounds := proposal.request_range) is None:
        return "No speed was timed repeatedly, so we give no range." if proposal.timed else None
    low, high = map(about, bounds)
    once = [row for row in proposal.timed if row.speed and not row.speed.slowdown_range]
    return (
        f"The uncertainty of the speed puts our need between {low} and {high} {proposal.unit}"
        + (f"; that of {names(once)} is not known." if once else ".")
    )


def assumptions(proposal: Proposal) -> list[tuple[str, str]]:
    """For each item of the hours: its value, and whether it was measured or is assumed."""
    rows = proposal.timed
    share = f"{100 * proposal.contingency:g}% of the experiments' sum"
    contingency = ("Contingency", f"{share} (assumed)." if proposal.contingency else "None.")
    if not rows:
        return [("Hours", "Our own estimates, not measured."), contingency]
    failures = _by_basis(rows, "failures", short_number, " in 1,000 node-days")
    if any(row.hours.lost for row in rows):
        failures += " Each loses half an interval and a restart."
    items = [
        ("Speed", " ".join(_speed_basis(proposal))),
        ("Jobs", _jobs(proposal)),
        ("Validation", _by_basis(rows, "validation", percent, " of the training time")),
    ]
    if pausing := [row for row in rows if row.inputs["other_pauses"].value >= NOTABLE_PAUSES]:
        share = _between([row.inputs["other_pauses"].value for row in pausing], percent)
        whose = "" if len(pausing) == len(rows) else f", for {names(pausing)}"
        items.append(("Other pauses", f"{share} of the training time (measured){whose}."))
    items += [
        ("Start-up", _by_basis(rows, "startup", duration, " a job, with compilation")),
        ("Checkpoint save", _by_basis(rows, "save", duration)),
    ]
    if any(row.inputs["load"].value for row in rows):
        items.append(("Checkpoint load", _by_basis(rows, "load", duration)))
    interval = _by_basis(rows, "every", duration) + _better_interval(rows)
    return [*items, ("Checkpoint interval", interval), ("Failures", failures), contingency]


def _jobs(proposal: Proposal) -> str:
    if not proposal.machine.limit_hours:
        return "No wall limit is assumed, so each run is one job."
    limit = f"The wall limit is {duration(proposal.machine.limit_hours)}"
    chains = [row.overheads for row in proposal.timed if row.overheads and row.jobs_per_run > 1]
    if not chains:
        return f"{limit}, and each measured run fits in one job."
    endings = {True: "saves just before it", False: "loses its work since the last checkpoint"}
    ending = " or ".join(dict.fromkeys(endings[each.saves_before_limit] for each in chains))
    return f"{limit}. A job {ending}, and the next one resumes."


def _better_interval(rows: Rows) -> str:
    stated = [row.overheads for row in rows if row.inputs["every"].basis != "advised"]
    best = [hours for costs in stated if costs and (hours := advised_interval(costs))]
    return f" The interval that would cost least is {_between(best, duration)}." if best else ""


def _speed_basis(proposal: Proposal) -> Iterator[str]:
    def basis(row: ExperimentCost) -> str:
        assert row.speed
        if row.speed.basis == "measured":
            return "measured at the production size"
        return f"{row.speed.basis} from other sizes"

    yield _for_each(grouped(proposal.timed, basis))
    for factor, rows in grouped(proposal.timed, lambda row: row.experiment.speed_factor).items():
        if factor:
            yield f"We assume {factor:g} times the benchmark's speed for {names(rows)}."
    if elsewhere := from_another_machine(proposal):
        machine = proposal.machine.name
        yield f"We assume that the benchmark's speed holds on {machine} for {names(elsewhere)}."
    if stated := [row for row in proposal.experiments if row.study is None]:
        yield f"The hours of {names(stated)} are our own estimate, with nothing added."


def from_another_machine(proposal: Proposal) -> list[ExperimentCost]:
    """Those with no `speed_factor` whose campaign is not known to be from the target machine."""
    machine = proposal.machine.name
    return [
        row
        for row in proposal.timed
        if machine and row.experiment.speed_factor is None
        if row.series.machine.is_cluster and row.series.machine.name != machine
    ]


def _by_basis(rows: Rows, key: Item, show: Callable[[float], str], suffix: str = "") -> str:
    words = {"stated": "assumed", "advised": "advised, as it costs least"}
    texts: dict[str, Rows] = {}

    def basis_of(row: ExperimentCost) -> str:
        return words.get(row.inputs[key].basis, row.inputs[key].basis)

    for basis, alike in grouped(rows, basis_of).items():
        values = _between([row.inputs[key].value for row in alike], show)
        if basis == "unknown":
            texts["neither measured nor counted"] = alike
        elif basis == "included":
            texts["included in the measured time"] = alike
        else:
            texts[f"{values}{suffix} ({basis})"] = alike
    return _for_each(texts)


def _for_each(texts: Mapping[str, Rows]) -> str:
    """One sentence that names the exceptions, and ends with what holds for most experiments."""
    *exceptions, usual = sorted(texts, key=lambda text: len(texts[text]))
    clauses = [f"{text} for {names(texts[text])}" for text in exceptions]
    if clauses and len(texts[usual]) == 1:
        usual = f"{usual} for {names(texts[usual])}"
    elif clauses:
        usual = f"otherwise {usual}"
    return f"{capital('; '.join([*clauses, usual]))}."


def _between(values: Sequence[float], show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys([show(min(values)), show(max(values))]))
