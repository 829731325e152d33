import json
import os
import shutil

import pytest

from hpcbench.errors import SettingError
from hpcbench.launch.containers import command_prefix, srun_arguments
from hpcbench.spec.slurm import Container
from support.commands import hpcbench, write_spec
from support.containers import make_sandbox

TRAIN = """
import os, pathlib, time
import torch.distributed
from hpcbench import Recorder

assert pathlib.Path("/etc/image").exists() and os.environ["LAUNCHED"] == "by the prefix"
assert pathlib.Path("/data/corpus").exists() and pathlib.Path("bench.yaml").exists()
assert (os.environ["CHOSEN"], os.environ["OMP_NUM_THREADS"]) == ("by the 'spec'", "1")
assert os.environ["LITERAL"] == "`a` $(b)"
torch.distributed.init_process_group("gloo")
with Recorder() as recorder:
    for _ in recorder.timed(range(100)):
        time.sleep(0.01)
        recorder.step(samples=8)
"""


def prefix(device="cuda", gpu_name=None, **container):
    container = Container(image="/images/a.sif", **container)
    return command_prefix(container, ["/w/runs", "/w"], "/w", device=device, gpu_name=gpu_name)


def test_apptainers_words():
    assert " ".join(prefix(runtime="singularity", mounts=["/d:/data:ro"], args="--no-home")) == (
        "singularity exec --nv --bind /w --bind /w/runs --bind /d:/data:ro --pwd /w --no-home "
        "/images/a.sif"
    )
    assert srun_arguments(Container(image="a.sif"), ["/w"], "/w") == []


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({"gpu_name": "NVIDIA A100"}, ["--nv"]),
        ({"gpu_name": "mi250x"}, ["--rocm"]),
        ({"gpu_libraries": "rocm"}, ["--rocm"]),
        ({"gpu_libraries": "none"}, []),
        ({"device": "cpu"}, []),
    ],
)
def test_the_flag_for_gpu_libraries(given, flags):
    words = prefix(**given)
    assert words[2 : words.index("--bind")] == flags


def test_pyxis_as_its_readme_describes_it():
    container = Container(
        image="nvcr.io#nvidia/pytorch:25.06-py3",
        runtime="pyxis",
        mounts=["/models", "/d:/data:ro"],
        args="--no-container-mount-home",
    )
    assert srun_arguments(container, ["/w"], "/w") == [
        "--container-image=nvcr.io#nvidia/pytorch:25.06-py3",
        "--container-mounts=/w:/w,/models:/models,/d:/data:ro",
        "--container-workdir=/w",
        "--no-container-mount-home",
    ]
    assert prefix(runtime="pyxis") == []
    with pytest.raises(SettingError, match="Pyxis cannot mount /a,b"):
        srun_arguments(container, ["/a,b"], "/w")


@pytest.mark.skipif(not shutil.which("apptainer"), reason="needs apptainer on the PATH")
def test_two_nodes_train_inside_a_real_image(cluster, tmp_path):
    work = tmp_path / "work, with: marks"
    for folder in (work, tmp_path / "code", tmp_path / "data" / "corpus"):
        folder.mkdir(parents=True)
    (tmp_path / "code" / "train.py").write_text(TRAIN)
    container = {
        "image": tmp_path / "image",
        "mounts": [*make_sandbox(tmp_path / "image"), "../data:/data:ro"],
        # Hide the host's /tmp, so that only hpcbench's own mounts bring the files in.
        "args": [
            "--no-mount",
            "tmp,home,cwd",
            "--writable-tmpfs",
            *["--no-privs"] * (os.getuid() == 0),
        ],
    }
    spec = write_spec(
        work,
        workload={"script": "../code/train.py", "device": "cpu"},
        grid={"gpus": 2, "cpus_per_gpu": 1},
        measure={"warmup_steps": 1, "steps": 3},
        slurm={
            "gpus_per_node": 1,
            "mem": "4G",
            "container": container,
            "env": {"CHOSEN": "by the 'spec'", "LITERAL": "`a` $(b)"},
            "launcher": ["env", "LAUNCHED=by the prefix"],
        },
    )
    hpcbench("submit", spec, "--wait", cwd=work)
    (result,) = work.glob("runs/bench/runs/*/attempt-1/result.json")
    observed = json.loads(result.read_text())["observed"]
    assert (observed["world_size"], observed["nodes"]) == (2, 2)
