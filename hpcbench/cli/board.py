"""How a campaign's status is shown: a grid, what needs attention, and what to type next."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from hpcbench.campaign.tracking.run_status import RunStatus, Status
from hpcbench.cli.output import print_table, printable, say, styled
from hpcbench.store.tuning_files import TUNED_SPEC
from hpcbench.store.verdict import LIVE, State
from hpcbench.text import counted, listing, short_number

_STYLES: dict[State, str] = {"failed": "bold red", "unknown": "yellow", "cancelled": "yellow"}
_MOST_REPEATS = 4
_MOST_POINTS = 60
_MOST_GROUPS = 12


def has_cpu_ranks(status: Status) -> bool:
    campaign = status.campaign
    return campaign.spec.workload.on(campaign.manifest.auto_device).device == "cpu"


def show_status(status: Status) -> None:
    on_cpu = has_cpu_ranks(status)
    hours = f"{'rank' if on_cpu else 'GPU'}-hours"
    if status.runs:
        _show_grid(status.runs, "CPU ranks" if on_cpu else "GPUs")
        _show_notes(status.runs)
        _show_what_was_measured(status)
    if status.runs and status.smoke:
        say()
    _show_smoke_tests(status, hours)
    spent = f"{short_number(status.gpu_hours)} {hours} spent"
    idle = sum(run.idle_gpu_hours for run in status.runs)
    if idle:
        spent += f", and {short_number(idle)} on the idle GPUs of whole nodes"
    tests = sum(each.gpu_hours for each in status.smoke if not each.campaign.manifest.local)
    if tests:
        spent += f", and {short_number(tests)} on smoke tests and checks"
    runs = "No runs yet"
    if status.runs:
        runs = f"{counted(len(status.runs), 'run')}: {_states(status)}"
    say(f"\n{runs}. {spent}.")
    show_next(status)


def show_next(status: Status) -> None:
    """The command that moves the campaign on. It is not wrapped, so that it can be pasted."""
    print(f"Next: {_next_step(status)}")


def _next_step(status: Status) -> str:
    folder = shlex.quote(str(status.folder))
    counts = status.counts
    if counts["failed"] or counts["unsubmitted"] or any(run.left_held for run in status.runs):
        return f"hpcbench resubmit {folder}"
    moved = next((run for run in status.runs if run.moved_from), None)
    if moved:
        home = shlex.quote(printable(str(moved.moved_from)))
        if moved.state in LIVE:
            return f"move the folder back to {home}, or: hpcbench cancel {folder}"
        return f"hpcbench status {home}  # the original"
    if any(run.stuck for run in status.runs):
        return f"hpcbench cancel {folder}  # then: resubmit --only RUN --set slurm.KEY=VALUE"
    if _may_be_running(status):
        return f"hpcbench status {folder} --watch"
    if not status.runs and not status.smoke[-1].done:
        return f"hpcbench status {shlex.quote(str(status.smoke[-1].folder))}"
    if counts["cancelled"]:
        return f"hpcbench resubmit {folder} --only '*'"
    if (status.folder / TUNED_SPEC).exists():
        return f"hpcbench submit {shlex.quote(str(status.folder / TUNED_SPEC))}"
    if status.campaign.is_smoke or not status.runs:
        return "hpcbench submit, without --smoke"
    return f"hpcbench report {folder}"


def _may_be_running(status: Status) -> bool:
    counts = status.counts
    tests_go_on = any(run.state in LIVE for each in status.smoke for run in each.runs)
    return tests_go_on or any(counts[state] for state in (*LIVE, "unknown"))


def _states(status: Status) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in status.counts.most_common())


def _show_smoke_tests(status: Status, hours: str) -> None:
    rows = []
    for each in status.smoke:
        spent = "local" if each.campaign.manifest.local else short_number(each.gpu_hours)
        rows.append([str(each.folder.relative_to(status.folder)), _states(each), spent])
    if rows:
        print_table(["smoke test or check", "runs", hours], rows, left=(0, 1))


def _show_grid(runs: list[RunStatus], size: str) -> None:
    points: dict[str, dict[int, RunStatus]] = defaultdict(dict)
    for each in sorted(runs, key=lambda each: (each.run.scaling != "weak", each.run.gpus)):
        points[each.run.id.rpartition("-")[0]][each.run.repeat] = each
    repeats = range(1, max(each.run.repeat for each in runs) + 1)
    rows = []
    for point, members in list(points.items())[:_MOST_POINTS]:
        cells = [_cell(members[n]) if n in members else "" for n in repeats[:_MOST_REPEATS]]
        if len(repeats) > _MOST_REPEATS:
            states = _grouped(members.values(), lambda each: each.state)
            cells = [", ".join(f"{len(alike)} {state}" for state, alike in states.items())]
        rows.append([point, str(next(iter(members.values())).run.gpus), *cells])
    columns = [f"r{n}" for n in repeats] if len(repeats) <= _MOST_REPEATS else ["repeats"]
    print_table(["point", size, *columns], rows, left=(0, *range(2, 2 + len(columns))))
    if len(points) > _MOST_POINTS:
        say(f"... and {len(points) - _MOST_POINTS:,} more points; --json lists every run.")


def _cell(status: RunStatus) -> str:
    return (status.cause or status.state) + ("!" if status.stuck or status.warnings else "")


def _show_notes(runs: list[RunStatus]) -> None:
    """Runs in the same state for the same reason share a note."""
    noted = [each for each in runs if each.detail or each.warnings]
    noted.sort(key=lambda each: (each.state != "failed", not each.stuck, each.state == "done"))
    groups = _grouped(noted, lambda e: (e.state, e.cause, e.detail, e.warnings))
    if groups:
        say()
    for alike in list(groups.values())[:_MOST_GROUPS]:
        _show_note(alike)
    if len(groups) > _MOST_GROUPS:
        say(f"... and {len(groups) - _MOST_GROUPS:,} more notes; --json lists every run.")


def _show_note(alike: list[RunStatus]) -> None:
    first = alike[0]
    names = listing([each.run.id for each in alike], most=2)
    state = f"{first.state} ({first.cause})" if first.cause else first.state
    if first.state in LIVE:
        never = ", which waiting will not clear" if first.stuck and not first.moved_from else ""
        say(f"{names}: {state}: {first.detail}{never}")
        return
    print(f"{names}: {styled(state, _STYLES.get(first.state, 'none'))}")
    if first.detail:
        say(first.detail, indent=2)
    for warning in first.warnings:
        say(f"Warning: {warning}", indent=2)
    if first.log:
        print(printable(f"  {first.log}"))


def _show_what_was_measured(status: Status) -> None:
    """For an unchanged program, what hpcbench took as its model, a step and a sample."""
    done = next((each for each in status.runs if each.state == "done"), None)
    if done is None:
        return
    result = status.campaign.attempt(done.run.id, done.attempt or 0).valid_result()
    if not (result and result.observed.taken_as):
        return
    workload = status.campaign.spec.workload
    program = Path(workload.main_file or "").name or workload.module or "the command"
    say(f"\nMeasured without changes to {program}:")
    for subject, explanation in result.explanations().items():
        say(f"- {subject}: {explanation}")


def _grouped(
    runs: Iterable[RunStatus], key: Callable[[RunStatus], object]
) -> dict[object, list[RunStatus]]:
    groups = defaultdict(list)
    for each in runs:
        groups[key(each)].append(each)
    return groups
