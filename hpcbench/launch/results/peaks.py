"""Devices' dense peak rates, which MFU is measured against."""

import re

# TFLOP/s without sparsity, as tabulated by Lightning, Composer, torchtitan, stas00/ml-engineering
# and the ROCm documentation. A pattern must match the whole name, less the vendor's: an A10 is no
# A100, and neither a MIG slice nor the custom A100-SXM-64GB has a confirmed peak.
_TFLOPS: dict[str, tuple[float, float | None, float, float | None]] = {
    # name: fp32, tf32, fp16, bf16
    r"V100-SXM2-(16|32)GB": (15.7, None, 125, None),
    r"V100-PCIE-(16|32)GB": (14, None, 112, None),
    r"A100-(SXM4|PCIE)-(40|80)GB|A100 80GB PCIE": (19.5, 156, 312, 312),
    # NVIDIA's T4 data sheet and Ada whitepaper, as tabulated by Lightning's throughput.py.
    r"T4": (8.1, None, 65, None),
    r"L4": (30.3, 60, 121, 121),
    # The same, but for fp16 and bf16 on the tensor cores, which are from torchtitan's utils.py.
    r"RTX A6000": (38.7, 77.4, 154.8, 154.8),
    r"A40": (37.4, 74.8, 149.7, 149.7),
    r"L40S": (91.6, 183, 362, 362),
    r"H100 80GB HBM3|H200|GH200( \d+GB?)?( HBM3E?)?": (67, 494.5, 989.5, 989.5),
    r"H100 PCIE": (51.2, 378, 756, 756),
    # Half of NVIDIA's figures with sparsity; torchtitan has the H100's, and Lightning the H200's.
    r"H100 NVL|H200 NVL": (60, 417.5, 835.5, 835.5),
    r"B200": (80, 1125, 2250, 2250),
    r"GB200": (80, 1250, 2500, 2500),  # One of its two GPUs, from stas00/ml-engineering.
    # One of its two dies, which SLURM counts as a GPU. In fp32, that of its matrix cores.
    r"MI250X": (47.9, None, 191.5, 191.5),
    r"MI300A( ACCELERATOR)?": (122.6, 490.3, 980.6, 980.6),  # The MI300X's, for 228 of 304 CUs.
    r"MI300X": (163.4, 653.7, 1307.4, 1307.4),
}
_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def peak_flops_per_s(device_name: str | None, precision: str | None) -> float | None:
    """The peak of a device as its driver names it; None unless it is in the table."""
    if device_name is None or precision not in _PRECISIONS:
        return None
    name = re.sub(r"^(NVIDIA |TESLA |AMD |INSTINCT )+", "", device_name.strip().upper())
    for pattern, peaks in _TFLOPS.items():
        if re.fullmatch(pattern, name) and (peak := peaks[_PRECISIONS.index(precision)]):
            return peak * 1e12
    return None
