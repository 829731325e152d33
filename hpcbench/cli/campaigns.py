"""Commands that start, look after and export a campaign."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import hpcbench
from hpcbench.cli.options import Arguments, Folder, Gpus, Json, Nodes, Set, with_flags
from hpcbench.cli.output import print_json, reader_is_gone, say, styled, warn
from hpcbench.text import counted

if TYPE_CHECKING:
    from hpcbench.campaign.tracking.run_status import Status

app = typer.Typer()

_JOBS_GO_ON = (
    "Local runs have stopped; jobs in SLURM's queue go on until\n"
    "`hpcbench cancel`. `hpcbench status` shows where each run stands."
)

Only = Annotated[
    list[str] | None,
    typer.Option("--only", metavar="RUN", help="A run, or a pattern like 'weak-g8-*'. Repeatable."),
]
Wait = Annotated[
    bool,
    typer.Option("--wait", help="Wait, and retry transient failures up to slurm.max_attempts (3)."),
]


@app.command()
def submit(
    spec: Annotated[
        Path,
        typer.Argument(metavar="SPEC", help="A spec file, a job script, or a campaign to add to."),
    ],
    arguments: Arguments = None,
    nodes: Nodes = None,
    gpus: Gpus = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default runs/<name>.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Run here, one run at a time.")] = False,
    wait: Wait = False,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Try a few steps, on one node and on two.")
    ] = False,
    overrides: Set = None,
) -> None:
    """Prepare, check and submit a spec's runs, or add to a campaign."""
    from hpcbench.campaign.submit import stored_spec
    from hpcbench.store.folder import Campaign, is_campaign

    overrides = with_flags(overrides, nodes, gpus, arguments)
    if is_campaign(spec):
        campaign = Campaign.open(spec, to_run=True)
        loaded = stored_spec(campaign, overrides)
        out, local = out or spec, local or campaign.manifest.local
    else:
        loaded = hpcbench.load_spec(spec, overrides)
    with _interruptible():
        status = hpcbench.submit(loaded, out, local=local, wait=wait, smoke=smoke)
    _finish(status, ended=local or wait)


@app.command()
def status(
    folder: Folder,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until all runs end.")] = False,
) -> None:
    """Show each run's state, and why it failed."""
    from hpcbench.campaign.tracking.tracker import pauses
    from hpcbench.cli.board import show_status
    from hpcbench.store.verdict import LIVE

    shown = None
    for pause_s in pauses():
        now = hpcbench.status(folder)
        runs = [run for each in (now, *now.smoke) for run in each.runs]
        may_change = (r.state in LIVE or (r.state == "unknown" and not r.stuck) for r in runs)
        last = not (watch and any(may_change))
        if as_json and last:
            print_json(now.to_json())
        elif not as_json and (summary := [(run.state, run.detail) for run in runs]) != shown:
            if watch:
                print("\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n" if shown else "", end="")
            show_status(now)
            shown = summary
        if last or reader_is_gone():
            return
        time.sleep(pause_s)


@app.command()
def logs(
    folder: Folder,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, such as weak-g8-c4-r1.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Follow until it ends.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, help="An earlier attempt.")] = None,
) -> None:
    """Show a run's output, from every node."""
    current = None
    for path, text in hpcbench.logs(folder, run, attempt=attempt, follow=follow):
        if path != current:
            print(("\n" if current else "") + styled(f"==> {path} <==", "bold"))
            current = path
        print(text, end="", flush=True)
        if reader_is_gone():
            return
    if current is None:
        say("No output yet.")


@app.command()
def resubmit(
    folder: Folder,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
    only: Only = None,
    wait: Wait = False,
    force: Annotated[bool, typer.Option("--force", help="Also retry failures you fixed.")] = False,
    overrides: Set = None,
) -> None:
    """Retry failed and unsubmitted runs, each as its cause needs."""
    with _interruptible():
        done = hpcbench.resubmit(
            folder,
            only=only or (),
            overrides=overrides or (),
            force=force,
            dry_run=dry_run,
            wait=wait,
        )
    retried = any(decision.retried for decision in done.decisions)
    if not done.decisions:
        say("No run has failed or is unsubmitted.")
    if not dry_run and (retried or wait):
        _finish(done.status, ended=wait or done.status.campaign.manifest.local)
    elif not done.decisions:
        _finish(done.status, ended=False)
    elif not dry_run and any(decision.state == "unknown" for decision in done.decisions):
        raise typer.Exit(1)


@app.command()
def cancel(folder: Folder, only: Only = None) -> None:
    """Cancel this campaign's jobs, and no others."""
    with _interruptible("Some jobs may still be queued; run `hpcbench cancel` again."):
        cancelled = hpcbench.cancel(folder, only=only or ())
    runs = counted(len(cancelled), "run")
    say(f"Cancelled {runs}." if cancelled else "No run is pending or running.")


@app.command()
def export(
    folder: Folder,
    project: Annotated[
        str | None, typer.Option(help="By default $WANDB_PROJECT, or else hpcbench.")
    ] = None,
    entity: Annotated[str | None, typer.Option(help="The user or team. By default, yours.")] = None,
    group: Annotated[str | None, typer.Option(help="By default, the campaign's name.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="A tag for every run. Repeatable.")] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Write files for `wandb sync`; send nothing.")
    ] = False,
) -> None:
    """Send a campaign's results to Weights & Biases."""
    done = hpcbench.export_wandb(
        folder, project=project, entity=entity, group=group, tags=tag or (), offline=offline
    )
    for problem in done.unreadable:
        warn(problem)
    say(
        f"Runs exported: {len(done.exported)}. Exported before: {len(done.earlier)}. "
        f"Without a valid result: {len(done.without_result)}."
    )
    if done.sync_command:
        print(f"Next: {done.sync_command}")


def _finish(status: "Status", *, ended: bool) -> None:
    from hpcbench.cli.board import show_next, show_status

    if not ended:
        show_next(status)
        return
    say()
    show_status(status)
    if not status.done:
        raise typer.Exit(1)


@contextmanager
def _interruptible(consequence: str = _JOBS_GO_ON) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"\nInterrupted. {consequence}", file=sys.stderr)
        raise typer.Exit(130) from None
