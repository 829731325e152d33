"""An AMD GPU's energy and utilisation, from files laid out as the amdgpu driver has them."""

import pytest

from hpcbench.probe.sensors import gpu_use
from hpcbench.probe.sensors.gpu_use import Amdgpu, GpuReading, Usage, total_energy_j, usage


@pytest.mark.parametrize(
    ("sensor", "watts"), [("power1_average", 400), ("power1_input", 400), ("", 0)]
)
def test_power_is_added_up_to_energy(tmp_path, monkeypatch, sensor, watts):
    (tmp_path / "hwmon/hwmon3").mkdir(parents=True)
    (tmp_path / "gpu_busy_percent").write_text("85\n")
    (tmp_path / "hwmon/hwmon3" / (sensor or "temp1_input")).write_text("400000000\n")
    monkeypatch.setattr(gpu_use.time, "monotonic", iter(range(100)).__next__)
    gpu = Amdgpu(tmp_path)
    assert gpu.open()
    readings = [GpuReading(age_s, *gpu.read()) for age_s in range(10, 0, -1)]
    monkeypatch.undo()
    assert usage(readings, window_s=10) == Usage(watts * 10, 0.85, 0)


def test_a_folder_of_another_driver_gives_no_reading(tmp_path):
    assert not Amdgpu(tmp_path).open()


@pytest.mark.parametrize(
    ("name", "energies", "expected"),
    [
        ("AMD Instinct MI250X", [500, 0, 480, 0], 980),
        ("AMD Instinct MI250X", [500], None),
        ("AMD Instinct MI250X", [500, 0, 480], None),
        ("AMD Instinct MI250X", [500, 480], None),
        ("AMD Instinct MI300X", [700, 690], 1390),
        ("AMD Instinct MI300X", [700, 0], None),
    ],
)
def test_two_dies_with_one_sensor_count_only_together(name, energies, expected):
    assert total_energy_j([Usage(energy_j) for energy_j in energies], name) == expected
