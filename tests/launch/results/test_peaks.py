import pytest

from hpcbench.launch.results.peaks import peak_flops_per_s


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("NVIDIA H200 NVL", "bf16", 835.5),
        ("NVIDIA H200", "bf16", 989.5),
        ("NVIDIA GB200", "fp16", 2500),
        ("AMD Instinct MI300A", "bf16", 980.6),
        ("AMD Instinct MI300A Accelerator", "tf32", 490.3),
        ("NVIDIA L4", "fp16", 121),
        ("Tesla T4", "fp16", 65),
        ("NVIDIA RTX A6000", "bf16", 154.8),
    ],
)
def test_common_devices_have_a_peak(name, precision, tflops):
    assert peak_flops_per_s(name, precision) == tflops * 1e12


@pytest.mark.parametrize(
    ("name", "precision"),
    [("Tesla T4", "bf16"), ("NVIDIA T400", "fp16"), ("NVIDIA RTX 6000 Ada Generation", "fp16")],
)
def test_a_similar_name_or_a_missing_precision_has_none(name, precision):
    assert peak_flops_per_s(name, precision) is None
