"""The `tune` command."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import hpcbench
from hpcbench.cli.options import Json, Set, SpecFile
from hpcbench.cli.output import print_json, print_table, say
from hpcbench.text import counted, number, one_line

if TYPE_CHECKING:
    from hpcbench.campaign.tune import Tuning
    from hpcbench.store.tuning_files import Trial

app = typer.Typer()


@app.command()
def tune(
    spec: SpecFile,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default runs/<name>-tune.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="By default the grid's largest size on one node."),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run the trials here.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and show the trials.")] = False,
    as_json: Json = False,
    overrides: Set = None,
) -> None:
    """Find the fastest batch and settings that fit; write tuned.yaml."""
    if as_json:
        logging.getLogger("hpcbench").setLevel(logging.WARNING)
    loaded = hpcbench.load_spec(spec, overrides or ())
    tuning = hpcbench.tune(loaded, out, gpus=gpus, local=local, wait=wait)
    if as_json:
        print_json(tuning.to_json())
    else:
        _show_trials(tuning)
        _show_outcome(tuning)
    if tuning.status.runs[0].state in ("failed", "cancelled"):
        raise typer.Exit(1)


def _show_trials(tuning: "Tuning") -> None:
    from hpcbench.campaign.tuning.search import fits
    from hpcbench.store.tuning_files import MICRO_BATCH

    if not tuning.trials:
        return
    written = tuning.trials[0]

    def note(trial: "Trial") -> str:
        settings = trial.settings.items()
        changes = {k: v for k, v in settings if k != MICRO_BATCH and v != written.settings[k]}
        remarks = {
            "best": trial is tuning.winner,
            "as written": trial is written,
            trial.cause or "too little memory left": not fits(trial),
        }
        return ", ".join([*(text for text, holds in remarks.items() if holds), *_pairs(changes)])

    rows = [
        [
            str(trial.settings[MICRO_BATCH]),
            number(trial.throughput, 3) if trial.throughput else "failed",
            f"{trial.memory_share:.0%}" if trial.memory_share else "",
            note(trial).replace("workload.", ""),
        ]
        for trial in tuning.trials
    ]
    unit = (tuning.winner or written).unit
    print()
    print_table(["Micro-batch", f"{unit.capitalize()}/s", "Memory", ""], rows, left=(3,))
    print()


def _show_outcome(tuning: "Tuning") -> None:
    from hpcbench.cli.board import has_cpu_ranks

    run, folder = tuning.status.runs[0], shlex.quote(str(tuning.status.folder))
    if tuning.best and tuning.winner:
        if tuning.winner is tuning.trials[0]:
            verdict = "Nothing was faster than the spec as written by more than the noise."
        elif tuning.gain:
            verdict = f"That is {tuning.gain:.2f} times as fast as the spec as written."
        else:
            verdict = "The spec as written did not fit."
        size = counted(run.run.gpus, "CPU rank" if has_cpu_ranks(tuning.status) else "GPU")
        say(f"Best on {size}: {', '.join(_pairs(tuning.best))}. {verdict}")
        if "batch.grad_accum" not in tuning.best and tuning.winner is not tuning.trials[0]:
            say("The global batch follows the micro-batch. To keep it, set batch.global.")
        print(f"Next: hpcbench submit {shlex.quote(str(tuning.spec))}")
    elif run.state in ("failed", "cancelled"):
        why = f" ({run.cause}): {one_line(run.detail)}" if run.cause else "."
        say(f"The search {'failed' if run.cause else 'was cancelled'}{why}")
        print(f"To go on from its last trial: hpcbench resubmit {folder} --only {run.run.id}")
    else:
        say(f"The search is {run.state}. Run this command again to see its trials.")
        print(f"To follow it: hpcbench status {folder}")


def _pairs(settings: Mapping[str, object]) -> list[str]:
    from hpcbench.redaction import redact

    return [
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in redact(settings).items()
    ]
