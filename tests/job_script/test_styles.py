"""Unedited job scripts, at two sizes on real Slurm."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import hpcbench
from support.containers import make_sandbox
from support.job_scripts import BATCH, STEP_S, STYLES, write_project

pytestmark = [pytest.mark.slow, pytest.mark.slurm]


@pytest.mark.parametrize("name", STYLES)
def test_a_script_runs_unedited(cluster, project, monkeypatch, name):
    style = STYLES[name]
    if style.needs and not shutil.which(style.needs):
        pytest.skip(f"needs {style.needs} on the PATH")
    write_project(project, style.text)
    if style.needs == "apptainer":
        # The campaign lies outside the project, so that only hpcbench's own mounts bring it in.
        make_sandbox(project / "image")
        Path("image/.singularity.d/env/91-path.sh").write_text("export PYTHONPATH=/of/image\n")
        Path("image/.singularity.d/env/99-base.sh").touch()  # as in every image that is built
        mounts = ["/usr", sys.prefix, sys.base_prefix, Path(pytest.__file__).resolve().parents[1]]
        options = ["--no-mount tmp,home", "--writable-tmpfs", "--no-privs" * (os.getuid() == 0)]
        options += [f"--bind {folder}" for folder in (*mounts, project)]
        monkeypatch.setenv("IMAGE_OPTIONS", " ".join(options))
    settings = {f"grid.{style.sizes}": [1, 2], "measure.steps": 5, "measure.communication_steps": 0}
    spec = hpcbench.load_spec("job.sbatch", settings | {"slurm.max_attempts": 1, "slurm.mem": "8G"})
    jobs_before = len(cluster.run("sacct", "-nX").splitlines())

    status = hpcbench.submit(spec, "../campaign", wait=True)

    assert [(run.state, run.detail) for run in status.runs] == [("done", "")] * 2
    for size, run in enumerate(status.runs, start=1):
        result = status.campaign.attempt(run.run.id, 1).result()
        seen, metrics = result.observed, result.metrics
        assert (seen.world_size, seen.nodes) == (size, size if style.sizes == "nodes" else 1)
        assert metrics.samples_per_s * metrics.step_time_s == pytest.approx(BATCH * size, rel=0.01)
        assert metrics.step_time_s >= STEP_S * size
        print("STEP", name, size, metrics.step_time_s)
    assert Path("precious").read_text() == Path("train.log").read_text() == "the user's"
    assert Path("job.sbatch").read_text() == style.text
    assert not Path("uploaded").exists()
    assert len(cluster.run("sacct", "-nX").splitlines()) <= jobs_before + 2
