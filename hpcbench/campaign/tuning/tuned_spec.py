"""`tuned.yaml`: the user's spec with the best settings."""

import io
import sys
from copy import deepcopy
from typing import cast

from ruamel.yaml import YAML

from hpcbench.spec.validation import assign
from hpcbench.store.tuning_files import MICRO_BATCH, Settings, TuningPlan


def spec_changes(plan: TuningPlan, settings: Settings) -> Settings:
    """The settings, with the accumulation that keeps the global batch where it is kept."""
    if not (step := plan.space.samples_per_rank):
        return settings
    return settings | {"batch.grad_accum": step // cast(int, settings[MICRO_BATCH])}


def tuned_spec(plan: TuningPlan, best: Settings, gpus: int) -> str:
    """The file's text. Its paths are absolute, so it works from any folder."""
    values = deepcopy(plan.spec_values)
    changes = spec_changes(plan, best)
    for key, value in changes.items():
        assign(values, key, value)
    vary = values.get("grid", {}).get("vary", {})
    for key in changes:
        vary.pop(key, None)
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = None, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    text.write(f"# Written by `hpcbench tune`, from trials with grid.gpus: {gpus}.\n")
    yaml.dump(values, text)
    return text.getvalue()
