import pytest

from hpcbench.slurm.gpu_memory import gpu_memory_of


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("h100", "80G"),
        ("A100", "40G"),
        ("a10", "24G"),
        ("nvidia_a100-sxm4-80gb", "80G"),
        ("nvidia_h100_80gb_hbm3", "80G"),
        ("nvidia_h100_80gb_hbm3_1g.10gb", "10G"),
        ("a100_1g.5gb", "5G"),
        ("v100-32g", "32G"),
        ("tesla_v100s", "32G"),
        ("geforce_rtx_2080_ti", "11G"),
        ("rtx_6000_ada", "48G"),
        ("rtxa6000", "48G"),
        ("gh200_480gb", "96G"),
        ("mi250", "64G"),
        ("t400", None),
        ("volta", None),
        ("", None),
    ],
)
def test_a_gpus_name_gives_its_memory(name, memory):
    assert gpu_memory_of(name) == memory
