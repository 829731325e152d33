import pytest

from hpcbench.errors import SettingError
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.workload import Workload
from hpcbench.workloads.compatibility import check_workload


@pytest.mark.parametrize("key", ["gpu_name", "gpu_type"])
@pytest.mark.parametrize("gpu", ["Tesla V100-SXM2-32GB", "v100s", "T4", "rtx2080ti", "tesla_p100"])
def test_gpus_before_ampere_have_no_bf16_or_tf32(key, gpu):
    for precision in ("bf16", "tf32"):
        with pytest.raises(SettingError, match=f"{gpu}, has no {precision}"):
            check_workload(Workload(device="cuda", precision=precision), Slurm(**{key: gpu}))
    check_workload(Workload(device="cuda", precision="fp16"), Slurm(**{key: gpu}))


@pytest.mark.parametrize(
    "gpu",
    ["NVIDIA A100-SXM-64GB", "a40", "L4", "RTX A4000", "RTX 6000 Ada", "MI250X", "gh200", None],
)
def test_later_and_unknown_gpus_are_let_through(gpu):
    assert check_workload(Workload(device="cuda", precision="bf16"), Slurm(gpu_name=gpu)) is None


@pytest.mark.parametrize(
    ("settings", "slurm", "key"),
    [
        ({"device": "cpu", "precision": "tf32"}, None, "precision"),
        ({"precision": "tf32"}, {"gpu_name": "AMD Instinct MI250X"}, "precision"),
        ({"device": "mps", "parallel": "fsdp"}, None, "parallel"),
        ({"device": "mps"}, {}, "device"),
        ({"device": "cpu", "engine": "trainer", "precision": "fp16"}, None, "precision"),
        ({"device": "cpu", "engine": "trainer", "parallel": "fsdp"}, None, "parallel"),
        ({"engine": "trainer", "parallel": "fsdp", "mode": "inference"}, None, "parallel"),
        ({"mode": "inference", "activation_checkpointing": True}, None, "activation_checkpointing"),
        ({"script": "/no/such/train.py"}, None, "script"),
        ({"target_len": 8}, None, "target_len"),
        ({"seq_len": 1}, None, "seq_len"),
        ({"data": {"labels": 5}}, None, "data.labels"),
        ({"data": {"tokenize": "loader"}}, None, "data.tokenize"),
        ({"task": "seq2seq", "data": {"layout": "packed"}}, None, "data.layout"),
        ({"script": __file__, "lora": {}}, None, "lora"),
    ],
)
def test_what_cannot_work_is_refused(settings, slurm, key):
    with pytest.raises(SettingError) as caught:
        check_workload(Workload(**settings).on("cuda"), None if slurm is None else Slurm(**slurm))
    assert caught.value.key == f"workload.{key}"
