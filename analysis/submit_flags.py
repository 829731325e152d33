"""The `--set` flags of a command that submits more runs of a series."""

import json
from collections.abc import Mapping

from pydantic import JsonValue

from hpcbench.spec.disclosure import shown
from hpcbench.spec.run import Run
from hpcbench.store.folder import Campaign


def narrowed(campaign: Campaign, run: Run) -> dict[str, JsonValue]:
    """The settings that leave only this run's value on each axis of the grid but its sizes."""
    grid = campaign.spec.grid
    axes: dict[str, tuple[object, JsonValue]] = {
        "grid.cpus_per_gpu": (grid.cpus_per_gpu, run.cpus_per_gpu),
        "grid.scaling": (grid.scaling, run.scaling),
        **{f"grid.vary.{key}": (grid.vary.get(key), value) for key, value in run.vary.items()},
    }
    # A value that may not be shown is left out, and its whole axis is run.
    return {
        key: [value]
        for key, (axis, value) in axes.items()
        if axis != (value,) and shown(value, key, as_label=True) == value
    }


def set_flags(settings: Mapping[str, JsonValue]) -> list[str]:
    words = []
    for key, value in settings.items():
        words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    return words
