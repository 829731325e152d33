"""Whether fp32 work on a GPU is taken for TF32, by torch's real switches and a made-up device."""

from types import SimpleNamespace

import pytest
import torch

from hpcbench.probe.sensors.devices import Device
from hpcbench.probe.sensors.model import ModelProbe

pytestmark = pytest.mark.slow

MODELS = {
    "linear": lambda: [torch.nn.Linear(2, 2)],
    "convolutional": lambda: [torch.nn.Conv1d(2, 2, 1)],
    "patches, then linear": lambda: [torch.nn.Conv1d(2, 2, 1), torch.nn.Linear(2, 2)],
}
GPUS = {"V100": (7, None), "A100": (8, None), "MI250X": (9, "gfx90a"), "MI300X": (9, "gfx942")}


@pytest.mark.parametrize(
    ("gpu", "layers", "switch", "override", "expected"),
    [
        ("A100", "linear", "highest", "", "fp32"),
        ("A100", "linear", "high", "", "tf32"),
        ("A100", "linear", "high", "0", "fp32"),
        ("A100", "convolutional", "highest", "", "tf32"),
        ("A100", "patches, then linear", "highest", "", "fp32"),
        ("V100", "linear", "high", "", "fp32"),
        ("MI250X", "linear", "high", "", "fp32"),
        ("MI300X", "linear", "high", "", "tf32"),
    ],
)
def test_tf32_is_what_most_layers_use(
    monkeypatch, request, gpu, layers, switch, override, expected
):
    major, architecture = GPUS[gpu]
    properties = SimpleNamespace(major=major, gcnArchName=architecture)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", architecture and "6.4")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(switch)
    probe = ModelProbe(model := torch.nn.Sequential(*MODELS[layers]()))
    probe.watch_precision()
    model(torch.ones(2, 2))
    assert probe.precision(Device("cuda")) == expected
