"""The recommendation and the request, in words."""

from collections.abc import Iterator, Sequence

from hpcbench.analysis.budget import Cost, billing_of
from hpcbench.analysis.caveats import FAR_FORECAST
from hpcbench.analysis.comparison import Comparison
from hpcbench.analysis.forecasting import Forecast
from hpcbench.analysis.forecasting.next_runs import NextRun
from hpcbench.analysis.forecasting.speed import Speed, speed_at
from hpcbench.analysis.formatting import about, duration, factor, percent_span, rounded_up
from hpcbench.analysis.layouts import layout_advice
from hpcbench.analysis.points import is_too_wide
from hpcbench.analysis.recommendation import (
    NEAR_BEST,
    Candidate,
    cost_ratio,
    curve,
)
from hpcbench.analysis.reporting import describing
from hpcbench.analysis.series import Family, Series, grouped
from hpcbench.analysis.study import Study, variant_curves
from hpcbench.text import capital, counted, listing, percent, whole

_NOTABLE_SHARE = 0.005
"""The share of a run from which an overhead is worth a mention."""
_FORECASTS = {
    "network": "Those from the network add the measured compute to the gradient exchange that it "
    "cannot hide, at the measured bandwidth.",
    "fit": "Those from a fit continue the curve of the measured sizes.",
}


def recommendations(study: Study, series: Series) -> list[str]:
    """On size and cores, and for the headline on variants."""
    plan = _plan_advice(study) if series is study.headline else None
    size = size_advice(series, "The measurements favour" if plan else "Run on")
    variant = _variant_advice(study) if series is study.headline else None
    layouts = layout_advice(series, study.leads) if series is study.headline else None
    sentences = [plan, size, cores_advice(study.family_of(series)), variant, layouts]
    return list(filter(None, sentences))


def size_advice(series: Series, lead_in: str = "Run on") -> str:
    choice, limit = series.choice, _limit(series)
    chosen, against = choice.chosen, choice.against
    if chosen is None:
        if choice.limit == "slow-network":
            return "No size is recommended until the network is fixed."
        return f"No size is recommended. {_too_efficient(series)}"
    size = series.sized(chosen.point.size)
    if len(series.points) == 1:
        return f"With {size} as the only size measured, none can be recommended over another."
    if against is None and chosen.point is choice.reference:
        reason = "Every size measured is billed alike, and this is the fastest."
        return f"{lead_in} {size}. {reason}"
    if against is None:
        largest = chosen.point is series.points[-1]
        reason = "It is the largest size measured, and its" if largest else "Its"
        reason += f" {choice.measure} of {percent(chosen.efficiency)} meets the threshold"
        reason += f" of {limit}."
    elif choice.limit == "slow-network":
        reason = "Larger sizes cannot be judged until the network is fixed."
    else:
        reason = _against(series, against, "the")
    return " ".join(filter(None, [f"{lead_in} {size}.", reason, _billing_note(series)]))


def _too_efficient(series: Series) -> str:
    odd = max(series.points, key=lambda point: point.efficiency)
    return (
        f"An efficiency of {odd.efficiency:.0%} on {series.sized(odd.size)} is too high to be "
        "scaling. Check that every size did the same kind of work, in the same unit, and that the "
        "baseline was not slowed."
    )


def _against(series: Series, against: Candidate, whose: str) -> str:
    size, limit, bounds = series.sized(against.point.size), _limit(series), against.efficiency_ci
    what = series.choice.measure
    if is_too_wide(bounds):
        return f"On {size} the {what} is too uncertain to rely on; more repeats would tell."
    if series.choice.limit == "uncertain" and bounds:
        return (
            f"On {size} the {what}, {percent(against.efficiency)}, is too uncertain to rely "
            f"on (95% interval {percent_span(bounds)}); more repeats would tell."
        )
    shown = percent(against.efficiency)
    shown = f"{against.efficiency:.3%}" if shown == percent(series.threshold) else shown
    return f"On {size} the {what} falls to {shown}, under {whose} threshold of {limit}."


def _billing_note(series: Series) -> str | None:
    if not series.choice.by_nodes:
        return None
    reference = series.sized(series.choice.reference.size)
    return f"Nodes are billed whole, so efficiency is taken per node, from {reference} up."


def _limit(series: Series) -> str:
    return f"{100 * series.threshold:g}%"


def cores_advice(family: Family) -> str | None:
    """None where only one core count was measured."""
    lead, members = family.lead, family.members
    if len(members) == 1 or lead.cores is None:
        return None
    place = members.index(lead)
    sentences = [f"Use {lead.cores}."]
    next_fewer, most = members[:place][-1:], members[place + 1 :][-1:]
    for other in (*next_fewer, *most):
        time = cost_ratio(curve(other.points), curve(lead.points))
        bill = cost_ratio(curve(other.points, lead.machine), curve(lead.points, lead.machine))
        if not (time and bill):
            continue
        sentence = f"With {other.setup.cpus_per_gpu}, the code is {_speed_change(time)}"
        if bill > max(1, 1.001 * time):
            sentence += f", and is billed {bill - 1:.0%} more"
        if len(other.points) < len(lead.points) and bill * (1 - NEAR_BEST) < 1:
            sentence += ", but was measured at fewer sizes"
        sentences.append(f"{sentence}.")
    return " ".join(sentences)


def _speed_change(time: float) -> str:
    """The change of throughput when the same work takes `time` times as long."""
    change = 1 / time - 1
    if abs(change) <= NEAR_BEST:
        return f"as fast, within {NEAR_BEST:.0%}"
    return f"{abs(change):.0%} {'faster' if change > 0 else 'slower'}"


def _variant_advice(study: Study) -> str | None:
    headline, *others = variants = study.variants
    own, *curves = variant_curves(variants)
    times = {s: cost_ratio(each, own) for s, each in zip(others, curves, strict=True)}
    ranked = sorted((time, s.number, s) for s, time in times.items() if time)
    if not ranked or not headline.qualifiers:
        return None
    time, _, rival = ranked[0]
    rank = f"the fastest of {len(variants)} variants" if time >= 1 else "not the fastest variant"
    return (
        f"These figures are for {', '.join(headline.qualifiers)}, {rank}. With "
        f"{', '.join(rival.qualifiers) or 'the defaults'}, the code is {_speed_change(time)}."
    )


def _plan_advice(study: Study) -> str | None:
    series = study.headline
    plan = study.planned(series)
    if plan is None or (series.choice.chosen and plan.size == series.recommended.size):
        return None
    basis = "" if plan.basis == "measured" else f" Its speed is {plan.basis}, not measured."
    for far in study.findings_of(FAR_FORECAST):
        basis = f" {far}"
    return f"The plan is for {series.sized(plan.size)}, as asked.{basis}{_saving(study)}"


def _saving(study: Study) -> str:
    """What the recommended size would cost, where it is less than the plan does."""
    series, planned = study.headline, study.chosen_cost(study.headline)
    for cost in study.costs(series) if planned and series.choice.chosen else []:
        if planned and cost.size == series.recommended.size and cost.request < planned.request:
            return (
                f" On {series.sized(cost.size)} the same work would cost "
                f"{rounded_up(cost.request)} {cost.request_unit}."
            )
    return ""


def request_advice(study: Study, lead_in: str = "Request") -> list[str]:
    """A sentence on one run, and one that asks for the hours; nothing without a budget."""
    series, budget, cost = study.headline, study.request, study.chosen_cost(study.headline)
    if budget is None or cost is None:
        return []
    run = f"One run of {budget.describe(series)} takes {_run_time(series, cost)}"
    if cost.energy_kwh:
        run += f". Over the whole request, the GPUs will use about {about(cost.energy_kwh)} kWh"
    amount = f"{rounded_up(cost.request)} {cost.request_unit}"
    if others := _in_other_units(series, cost):
        amount += f" ({', '.join(others)})"
    return [f"{run}.", f"{lead_in} {amount} for {budget.terms}."]


def _run_time(series: Series, cost: Cost) -> str:
    text = f"{duration(cost.run_hours)} on {series.sized(cost.size)}"
    if cost.jobs_per_run > 1 and series.machine.limit_hours:
        limit = duration(series.machine.limit_hours)
        text += f", as {cost.jobs_per_run:,} jobs of up to {limit} that restart from checkpoints"
    overheads = {
        "validation": cost.validation_hours,
        "other pauses": cost.other_pause_hours,
        "start-up": cost.startup_hours,
        "saving checkpoints": cost.checkpoint_hours,
        "work lost to failures": cost.lost_hours,
    }
    notable = [
        f"{duration(hours)} of {name}"
        for name, hours in overheads.items()
        if hours > _NOTABLE_SHARE * cost.wall_hours
    ]
    return f"{text}, including {listing(notable)}" if notable else text


def _in_other_units(series: Series, cost: Cost) -> list[str]:
    billing = billing_of(series)
    amounts = {"GPU-hours": cost.gpu_hours, "node-hours": cost.node_hours}
    if billing:
        amounts.pop(billing.unit, None)
    else:
        amounts["core-hours"] = cost.core_hours
    amounts.pop(cost.request_unit, None)
    others = [f"{rounded_up(amount)} {name}" for name, amount in amounts.items() if amount]
    if billing and cost.billed and billing.unit.lower() != cost.request_unit.lower():
        others.append(f"billed as {rounded_up(cost.billed)} {billing.unit}")
    return others


def paragraph(study: Study) -> str:
    """A paragraph for a proposal, which claims only what was measured."""
    return " ".join(filter(None, _sentences(study)))


def _sentences(study: Study) -> Iterator[str | None]:
    series = study.headline
    choice, plan = series.choice, study.planned(series)
    yield what_was_measured(series)
    if plan is None:
        return
    yield _billing_note(series)
    yield _at_plan(series, plan)
    if len(series.points) > 1 and choice.chosen and plan.size == series.recommended.size:
        if choice.against and choice.limit != "slow-network":
            yield _against(series, choice.against, "our")
        yield f"We therefore plan to run on {series.sized(plan.size)}."


def how_it_scales(study: Study) -> str:
    """The speed at the production size, and what becomes of it at the largest."""
    series, plan = study.headline, study.planned(study.headline)
    sentences = [_at_plan(series, plan)] if plan else []
    last = series.points[-1]
    if len(series.points) > 1 and not last.is_too_noisy and (plan is None or plan.size < last.size):
        reference, efficiency, _ = describing.efficiency(speed_at(series, last.size))
        sentences.append(
            f"On {series.sized(last.size)}, the largest size measured, it has "
            f"{factor(last.speedup / reference.speedup)} times the speed on "
            f"{series.sized(reference.size)}, for an efficiency of {percent(efficiency)}."
        )
    if noisy := [whole(point.size) for point in series.points if point.is_too_noisy]:
        sizes = f"{listing(noisy)} {series.setup.unit}"
        sentences.append(f"The timings are too noisy to give the efficiency on {sizes}.")
    return " ".join(sentences)


def what_was_measured(series: Series) -> str:
    repeats = [point.repeats for point in series.points]
    fewest, most = min(repeats), max(repeats)
    times = {1: "once", 2: "twice"}.get(most, f"{most} times")
    if fewest < most:
        times = "once or twice" if most == 2 else f"{fewest} to {most} times"
    subject = f"{describing.subject(series)} on {describing.sizes(series)}"
    is_counted = most > 1 or not series.setup.method.is_table
    if len(repeats) == 1:
        return f"We timed {subject}, {times}." if is_counted else f"We timed {subject}."
    scaling = " ".join(filter(None, [series.setup.scaling, "scaling"]))
    how = (
        f"timing each of {len(repeats)} sizes {times}" if is_counted else f"at {len(repeats)} sizes"
    )
    return f"We measured the {scaling} of {subject}, {how}."


def _at_plan(series: Series, plan: Speed) -> str:
    place = f"on {series.sized(plan.size)}" + (f" with {series.cores}" if series.cores else "")
    value, unit = describing.speed(plan)
    verb = "reach" if series.setup.rate else "take"
    if plan.basis == "measured":
        claim = f"{capital(place)} it {'reaches' if series.setup.rate else 'takes'}"
    else:
        claim = f"We plan to run {place}, which we did not measure. It is {plan.basis} to {verb}"
    gain = ""
    reference, efficiency, bounds = describing.efficiency(plan)
    if plan.size != reference.size:
        kind = "95% interval" if plan.basis == "measured" else "range"
        gain = (
            f", {factor(plan.speedup / reference.speedup)} times the speed on "
            f"{series.sized(reference.size)}, for a parallel efficiency of {percent(efficiency)}"
            + (f" ({kind} {percent_span(bounds)})" if bounds else "")
        )
    return f"{claim} {about(value)} {unit}{gain}."


def forecast_method(forecasts: Sequence[Forecast]) -> Iterator[str]:
    if forecasts:
        yield (
            "Forecasts are extrapolations, not measurements, and the recommendation does not rest "
            "on them."
        )
    yield from (
        text for basis, text in _FORECASTS.items() if any(f.basis == basis for f in forecasts)
    )
    if any(ahead.leaves_node for ahead in forecasts):
        yield (
            "Where a forecast leaves the node, the network's cost was not measured: the figure "
            "assumes a usual one, and the band is wider."
        )


def next_run(series: Series, run: NextRun) -> str:
    is_more = any(point.size == run.gpus for point in series.points)
    cost = f" ({about(run.gpu_hours)} GPU-hours)" if run.gpu_hours else ""
    repeats = counted(run.repeats, "more repeat" if is_more else "repeat")
    return f"{repeats} on {series.sized(run.gpus)}{cost}: {run.reason}."


def columns_read(study: Study) -> Iterator[str]:
    """For each table, what its columns were taken for."""
    for source, uses in grouped(study.inputs.columns, lambda use: use.source).items():
        yield f"{source}: {' '.join(f'`{use.heading}`: {use.use}.' for use in uses)}"


def conclusion(comparison: Comparison) -> str:
    verdicts = [ratio.verdict for pair in comparison.pairs for ratio in pair.ratios]
    tested = len(verdicts) - verdicts.count(None)
    if not tested:
        return "No point has repeats on both sides, so no difference can be told from noise."
    sentences = [
        f"B is significantly slower at {verdicts.count('slower')} and faster at "
        f"{verdicts.count('faster')} of {counted(tested, 'point')}."
    ]
    if None in verdicts:
        sentences.append(f"The other {len(verdicts) - tested} lack repeats.")
    if slower := sum(bool(p.overall and p.overall.verdict == "slower") for p in comparison.pairs):
        sentences.append(f"Over all sizes together, it is slower in {slower:,} series.")
    if tested > 1:
        sentences.append("Verdicts use wider intervals, so that all hold together at 95%.")
    return " ".join(sentences)
