"""Logs that people already have: made-up numbers, in the formats of real programs."""

import json
from pathlib import Path

import pytest

from hpcbench.analysis import analyze
from hpcbench.errors import InputError
from support.campaigns import Bench
from support.commands import hpcbench as cli


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


def megatron(name, gpus, ms, batch=None, steps=12, **arguments):
    lines = [f"using world size: {gpus}, data-parallel size: {gpus}"] if gpus else []
    lines += [
        f"  {key} {'.' * 30} {value}" for key, value in ({"seq_length": 512} | arguments).items()
    ]
    for n in range(1, steps + 1):
        lines.append(
            f" iteration {n:8d}/ 99 | elapsed time per iteration (ms): {ms * (5, 1)[n > 1] + n % 3}"
            f" | global batch size: {batch or 4 * gpus:5d} |"
        )
    return write(name, lines)


def series(*paths, **flags):
    return analyze(*paths, **flags).to_dict()["series"]


def efficiency(*paths, **flags):
    (only,) = series(*paths, **flags)
    return only["scaling"], round(only["points"][-1]["efficiency"], 2)


def refusal(*paths, **flags):
    with pytest.raises(InputError) as raised:
        analyze(*paths, **flags)
    return str(raised.value)


def test_one_preset_that_fits_is_read_and_the_batches_show_the_scaling():
    base = megatron("slurm-1.out", 4, 900)
    assert efficiency(base, megatron("slurm-2.out", 8, 1000)) == ("weak", 0.9)
    strong = megatron("slurm-3.out", 8, 600, batch=16)
    assert efficiency(base, strong, output="megatron") == ("strong", 0.75)
    assert "show strong scaling" in refusal(base, strong, scaling="weak")


@pytest.mark.parametrize(
    "mesh",
    [
        "Building 2-D device mesh with ['dp_shard', 'tp'], [{0}, 2]",
        "Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard={0}, cp=1, tp=2",
    ],
)
def test_torchtitan_says_its_size_by_its_mesh(mesh):
    for shards, tps in ((2, "5,000"), (4, "4,000")):
        steps = [f"step: {n} loss: 2.0 tps: {tps}" for n in range(5)]
        write(f"{shards}.log", [mesh.format(shards), *steps])
    (only,) = series("2.log", "4.log")
    assert [point["throughput"] for point in only["points"]] == [20_000, 32_000]


@pytest.mark.parametrize(
    ("line", "pattern", "unit"),
    [
        ("step {n}: {rate} tok/s", r"([\d.]+) tok", "tokens/s"),
        ("samples_per_sec={rate} loss=2", r"sec=([\d.]+)", "samples/s"),
        ("step {n} took {ms} ms", r"took (\d+)", None),
    ],
)
def test_a_patterns_kind_is_seen_from_its_line(line, pattern, unit):
    for name, rate, ms in (("a.out", 100, 400), ("b.out", 160, 500)):
        write(name, [line.format(n=n, rate=rate, ms=ms) for n in range(6)])
    flags = {"output": {"pattern": pattern}, "devices": [1, 2]}
    assert efficiency("a.out", "b.out", scaling="weak", **flags) == ("weak", 0.8)
    if unit:
        assert series("a.out", "b.out", **flags)[0]["throughput_unit"] == unit
    else:
        assert "--scaling" in refusal("a.out", "b.out", **flags)


def test_what_a_log_does_not_say_names_its_flag():
    log = write("a.out", ["world_size=1", *["perf 12"] * 5])
    assert all(flag in refusal(log) for flag in ("--output", "--pattern", "--devices"))
    output = {"pattern": r"perf (\d+)"}
    assert "--kind" in refusal(log, output=output)
    assert "--devices" in refusal(log, output=output | {"kind": "time"})
    assert "--pattern: " in refusal(log, output={"pattern": "perf"})
    both = write("b.out", [Path(megatron("b.out", 4, 900)).read_text(), "iter 1: time 9.00ms"])
    assert "megatron and nanogpt" in refusal(both)


def test_logs_that_cannot_be_used_are_listed():
    good = megatron("good.out", 4, 900)
    crashed = megatron("crashed.out", 8, 900, steps=1)
    two = write("two.out", [Path(each).read_text() for each in (good, crashed)])
    found = analyze(good, crashed, two, write("empty.out", []), output="megatron")
    reasons = dict(found.excluded.values)
    assert "warm-up" in reasons["crashed.out"]
    assert "4 and 8 devices" in reasons["two.out"]
    assert "no line matches" in reasons["empty.out"]
    assert "--devices gives 2" in refusal(good, devices=2)


@pytest.mark.parametrize(
    "other", [{"hidden_size": 2048}, {"tensor_model_parallel_size": 2}, {"batch": 64}]
)
def test_logs_of_another_set_up_are_no_repeats(other):
    same = {"hidden_size": 1024, "tensor_model_parallel_size": 1}
    logs = [megatron(f"{n}.out", gpus, 900 + n, **same) for n, gpus in enumerate((4, 4, 8))]
    found = series(*logs, megatron("other.out", 4, 2000, **same | other))
    assert sorted(len(each["points"]) for each in found) == [1, 2]
    assert len({each["label"] for each in found}) == 2


@pytest.mark.slow
def test_a_job_and_its_log_give_the_same_figures():
    logs = [megatron(f"slurm-{gpus}.out", gpus, ms) for gpus, ms in ((1, 700), (2, 800))]
    workload = {"command": ["cat", "slurm-{gpus}.out"], "output": "megatron", "device": "cpu"}
    bench = Bench(workload=workload, grid={"gpus": [1, 2]})
    bench.submit(local=True)
    (of_jobs,) = series(bench.folder)
    printed = cli("analyze", *logs, "--output", "megatron", "--json").stdout
    (of_logs,) = json.loads(printed)["series"]
    for key in ("throughput", "time_s", "tokens_per_s", "efficiency"):
        assert [p[key] for p in of_logs["points"]] == [p[key] for p in of_jobs["points"]]
    assert of_logs["scaling"] == of_jobs["scaling"] == "weak"
