"""A campaign's results as Weights & Biases runs, sent from the login node after the fact."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from hpcbench.atomic_files import write_once
from hpcbench.errors import HpcbenchError, InputError
from hpcbench.nested import flatten
from hpcbench.spec import Spec
from hpcbench.spec.disclosure import shown, shown_finding
from hpcbench.store.folder import Campaign, counted_attempt
from hpcbench.store.result import Result

if TYPE_CHECKING:
    import wandb

_PER_STEP = ("time_s", "data_wait_s", "forward_s", "backward_s", "optimizer_s", "loss")
_NO_HOST_METADATA = {
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
    "console": "off",
    "silent": True,
}
"""Otherwise the login node's hardware and load would pass for those of the run."""


@dataclass
class Export:
    """What became of each run, by its id."""

    exported: list[str] = field(default_factory=list)
    earlier: list[str] = field(default_factory=list)
    without_result: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """A message for each damaged result."""
    sync_command: str | None = None
    """After an offline export, the command that uploads it."""


def export_wandb(
    folder: str | os.PathLike[str],
    *,
    project: str | None = None,
    entity: str | None = None,
    group: str | None = None,
    tags: Sequence[str] = (),
    offline: bool = False,
) -> Export:
    """Make a W&B run of each valid result that this project has not been sent yet."""
    campaign = Campaign.open(folder)
    if offline:  # the client reports its own errors even when it is offline
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb
    except ImportError:
        raise HpcbenchError("the export needs W&B's client: pip install wandb") from None
    try:
        usual = wandb.setup().settings
        if usual.mode == "disabled" and not offline:
            raise InputError("W&B is disabled here; unset WANDB_MODE, or run `wandb enabled`")
        settings = wandb.Settings(
            mode="offline" if offline or usual.mode in ("offline", "dryrun") else "online",
            base_url=usual.base_url,
            project=project or usual.project or "hpcbench",
            entity=entity or usual.entity,
            run_group=group or campaign.spec.name,
            run_tags=tuple(tags) or usual.run_tags,
            **_NO_HOST_METADATA,  # type: ignore[arg-type]
        )
    except (wandb.Error, ValueError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"W&B: {reason}") from None
    try:
        return _export(campaign, settings)
    except wandb.Error as error:
        raise HpcbenchError(
            f"W&B: {error}\nRuns sent so far are kept. Without a network, use --offline."
        ) from None


def _export(campaign: Campaign, settings: "wandb.Settings") -> Export:
    destination = _digest(settings.mode, settings.base_url, settings.entity, settings.project)
    home = campaign.folder.absolute() / "wandb" / destination
    done = Export()
    for run in campaign.runs:
        attempts = campaign.attempts(run.id)
        if not (found := counted_attempt(attempts)):
            done.without_result.append(run.id)
            try:
                for attempt in attempts:
                    attempt.result()
            except InputError as error:
                done.unreadable.append(str(error))
            continue
        attempt, result = found
        # W&B knows a run by its id, so even a lost receipt cannot make a second one.
        name = _digest(campaign.id, run.id, attempt.number)
        receipt = home / "sent" / name
        if receipt.exists():
            done.earlier.append(run.id)
            continue
        receipt.parent.mkdir(parents=True, exist_ok=True)
        _send(result, campaign.spec, name, home, settings)
        write_once(receipt, f"{run.id}\n", sync=False)
        done.exported.append(run.id)
    if settings.mode == "offline" and (done.exported or done.earlier):
        done.sync_command = f"wandb sync {shlex.quote(str(home / 'wandb'))}/offline-run-*"
    return done


def _send(result: Result, spec: Spec, name: str, home: Path, settings: "wandb.Settings") -> None:
    import wandb

    online = settings.mode == "online"
    given = spec.model_dump(mode="json") | {"asked": result.asked.model_dump(mode="json")}
    warnings = "\n".join(shown_finding(warning, given).message for warning in result.warnings)
    with wandb.init(
        id=name,
        name=result.asked.run.id,
        job_type="benchmark",
        dir=home,
        config=_config(result),
        notes=warnings or None,
        resume="allow" if online else None,
        force=online,  # or a user who is not logged in would go offline unawares
        reinit="create_new",
        settings=settings,
    ) as run:
        columns = {key: getattr(result.steps, key) or () for key in _PER_STEP}
        for step in range(len(result.steps.time_s)):  # a resumed run drops the steps that it has
            row = {key: values[step] for key, values in columns.items() if step < len(values)}
            run.log({f"step/{key}": value for key, value in row.items() if value is not None}, step)
        run.summary.update(_summary(result))


def _config(result: Result) -> dict[str, Any]:
    asked = result.asked.model_dump(mode="json")
    point = asked.pop("run")
    point["ranks"] = point.pop("gpus")  # they are GPUs only if `observed.device` says so
    observed = result.observed.model_dump(mode="json", exclude={"ranks"})
    provenance = result.model_dump(
        mode="json", include={"timing", "versions", "hardware", "job_id", "finished"}
    )
    return dict(shown(point | asked | provenance | {"observed": observed}))


def _summary(result: Result) -> dict[str, Any]:
    extras = {"memory", "evaluation", "parameters", "trainable_parameters"}
    figures = result.metrics.model_dump() | result.model_dump(include=extras)
    return {
        key.replace(".", "/"): value for key, value in flatten(figures).items() if value is not None
    }


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
