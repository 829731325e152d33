"""Whether the host or the device sets the pace, on the simulated GPU."""

import json

import pytest

from support import paced_scripts
from support.ranks import (
    checks,
    result_in,
    run_attempts,
    write_job,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("paces")
    for name in paced_scripts.PACES:
        measure = {} if name == "auto" else {"warmup_steps": 2, "steps": 8}
        write_job(root / name, workload={"device": "cuda"}, measure=measure)
    run_attempts(1, "paced_scripts", [root / name for name in paced_scripts.PACES])
    return root


@pytest.mark.parametrize("name", paced_scripts.PACES)
def test_only_a_run_that_waits_for_kernel_launches_is_warned_of(root, name):
    result = result_in(root / name)
    assert result.invalid == []
    assert checks(result.warnings) == ({"launch-bound"} if name == "launch_bound" else set())


def test_auto_mode_measures_for_ten_seconds_and_never_waits_for_the_device(root):
    result = result_in(root / "auto")
    assert result.steps.stopped_by == "target-error" and len(result.steps.time_s) > 150
    assert 10 <= result.metrics.window_s < 20
    assert json.loads((root / "auto/gpu.json").read_text()) == {"syncs": 0, "faults": []}
