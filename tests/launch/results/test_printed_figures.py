"""Figures read from a program's output: made-up numbers, in the formats of real programs."""

import math
import sys
import tracemalloc
from itertools import accumulate
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from hpcbench.errors import HpcbenchError
from hpcbench.launch.results.printed_figures import read_figures
from hpcbench.launch.results.printed_result import Program, printed_measurement
from hpcbench.launch.results.progress_bars import Bars
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.spec.output import Output
from support.campaigns import Bench
from support.commands import hpcbench as cli
from support.specs import refusal

NANOGPT = "".join(
    f"iter {n}: loss 3.1000, time {900 if n % 10 else 20000:.2f}ms, mfu 31.00%\n"
    for n in range(1, 21)
)
MEGATRON = " iteration 3/ 9 | elapsed time per iteration (ms): 1500.0 | global batch size: 32 |\n"
TITAN = "INFO - \x1b[31mstep:  4  \x1b[32mloss: 6.1  \x1b[34mtps: 4,800  \x1b[36mtflops: 300.00\n"
SHARDS = "\rLoading checkpoint shards: 100%|#####| 2/2 [02:00<00:00, 25.00it/s]\n"
SLOW_BAR = "\r100%|#####| 20/20 [00:57<00:00,  2.86s/it]\n"
RATE = {"pattern": r"rate ([\d.]+)", "kind": "throughput"}
TIME = {"pattern": r"took ([\d.]+)", "kind": "time"}


def bar(title, step_times, *, unit="it", averaged=False):
    """A pass as tqdm draws it. Lightning's rate is `averaged` from the start."""
    total, text = len(step_times), ""
    for step, clock in enumerate(accumulate(step_times, initial=0)):
        rate = step and (step / clock if averaged else 1 / step_times[step - 1])
        shape = "{l_bar}{bar}| {n}/{total} [{elapsed}<{remaining}, {rate_noinv_fmt}]"
        text += "\r" + tqdm.format_meter(
            step, total, clock, prefix=title, unit=unit, rate=rate, bar_format=averaged and shape
        )
    return text + "\n"


def measured(text, output, *, gpus=1, batch=(), device="cpu", **workload):
    workload = {"command": "train", "output": output} | workload
    spec = Spec.model_validate({"workload": workload, "grid": {"gpus": gpus}, "batch": dict(batch)})
    (job,) = make_jobs(spec, expand(spec), device)
    logs = [Path(f"node-{n}.log") for n, _ in enumerate(text.split("\f"))]
    for log, part in zip(logs, text.split("\f"), strict=True):
        log.write_bytes(part.encode())
    return printed_measurement(Program.of(job), job.workload.output, logs)._asdict()


def metrics(*arguments, **options):
    return measured(*arguments, **options)["metrics"].model_dump(exclude_none=True)


def warnings(*arguments):
    found = measured(*arguments)
    return " ".join(finding.message for finding in found["warnings"] + found["invalid"])


def invalid(*arguments, **options):
    return " ".join(finding.message for finding in measured(*arguments, **options)["invalid"])


def took(*figures):
    return "".join(f"took {figure}\n" for figure in figures)


@pytest.mark.parametrize(
    ("text", "preset", "expected"),
    [
        (NANOGPT, "nanogpt", {"program_time_s": 0.9, "step_time_s": 0.9}),
        (
            f"tokens per iteration will be: 9,000\n{NANOGPT}",
            "nanoGPT",
            {"program_time_s": 0.9, "step_time_s": 0.9, "tokens_per_s": 10_000},
        ),
        (
            f"  seq_length ......... 300\n\f{MEGATRON * 9}",
            "megatron",
            {
                "program_time_s": 1.5,
                "step_time_s": 1.5,
                "samples_per_s": 32 / 1.5,
                "tokens_per_s": 6400,
            },
        ),
        (
            TITAN * 3 + "validate step:  4  loss: 6.0  tps: 19,000\n" * 9,
            "torchtitan",
            {"program_rate": 9600, "tokens_per_s": 9600},
        ),
        (
            "\rEpoch 0: 100%|#####| 40/40 [00:10<00:00,  3.80it/s, v_num=0]\n",
            "tqdm",
            {"program_rate": 3.8, "step_time_s": 1 / 3.8},
        ),
        (SHARDS + SLOW_BAR, "tqdm", {"program_rate": 1 / 2.86, "step_time_s": 2.86}),
        (
            SLOW_BAR + "\r100%|#####| 9/9 [00:01<00:00,  8.00it/s]\x1b[A" * 5,
            "tqdm",
            {"program_rate": 1 / 2.86, "step_time_s": 2.86},
        ),
    ],
)
def test_presets(text, preset, expected):
    assert metrics(text, preset, gpus=2) == pytest.approx(expected)
    assert warnings(text, preset) == ""


@pytest.mark.parametrize(
    ("text", "step_s"),
    [
        (bar("Epoch 0", [20] + [0.25] * 199, averaged=True), 0.25),
        (bar("Epoch 0", [30] * 40, averaged=True), 30),
        (bar("train", [9] + [0.5] * 19, unit="batch") + bar("val", [0.1] * 300), 0.5),
        (bar("", [2] * 20, unit="step"), 2),
        (bar("Epoch", [11] * 3) + bar("Iteration", [0.5] * 20) * 3, 0.5),
        ("Epoch 0/0  ━━━━━━━━ 40/40 0:00:07 • 0:00:00 8.00it/s \n", 0.125),
        ("\r7it [00:03,  2.00it/s]\n", 0.5),
    ],
    ids=["averaged", "coarse", "batches", "slow", "nested", "rich", "endless"],
)
def test_progress_bars(text, step_s):
    assert metrics(text, "tqdm")["step_time_s"] == pytest.approx(step_s, rel=0.02)
    assert warnings(text, "tqdm") == ""


def test_two_bars_that_could_each_be_the_training():
    text = bar("", [0.5] * 20) + bar("", [0.1] * 120)
    assert "another, without a title of 20 steps," in invalid(text, "tqdm")


def test_an_epochs_bar_is_not_taken_for_steps_under_accumulation():
    text = bar("Epoch 0", [0.25] * 40, averaged=True)
    assert "micro-batches" in invalid(text, "tqdm", batch={"grad_accum": 4})


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 59), st.integers(0, 300)), min_size=1))
def test_any_updates_of_a_bar_give_positive_rates(updates):
    lines = [f"5%|#| {n}/3 [00:{s:02}<00:01, {rate / 100:.2f}it/s]" for n, s, rate in updates]
    bars = Bars()
    for line in lines:
        bars.read(line)
    assert all(0 < rate < math.inf for rate in bars.training_bar()[0].rates)


def test_other_releases_of_the_presets_programs():
    assert metrics(MEGATRON.replace("(ms): 1500.0", "(s): 1.50"), "megatron")["step_time_s"] == 1.5
    assert metrics(TITAN.replace("tps", "wps"), "torchtitan")["tokens_per_s"] == 4800


def test_nanogpt_on_a_gpu_must_log_every_step():
    text = "".join(f"iter {n}: loss 3.1000, time 90.00ms\n" for n in (0, 10, 20))
    (finding,) = measured(text, "nanogpt", device="cuda")["invalid"]
    assert "--log_interval=1" in finding.message
    assert measured(NANOGPT, "nanogpt", device="cuda")["invalid"] == []
    assert warnings(text, "nanogpt") == ""


def test_a_pattern_for_fast_bars_follows_the_turned_unit():
    output = {"pattern": r"([\d.]+)it/s", "kind": "throughput", "unit": "it"}
    assert metrics(SHARDS + SLOW_BAR, output)["program_rate"] == pytest.approx(1 / 2.86)


def test_warm_up_is_left_out_of_a_series():
    text = "".join(f"took {s}\n" for s in (9, 4, 2, 1, 1, 1, 1.2, 1, 0.8, 1))
    steps = measured(text, TIME | {"use": "mean"})["steps"]
    assert (steps.warmup_time_s, len(steps.time_s)) == ([9, 4, 2], 7)
    assert metrics(text, TIME | {"use": "mean", "skip": 2})["step_time_s"] == 9 / 8
    with pytest.raises(HpcbenchError, match="printed only 10 figures"):
        metrics(text, TIME | {"use": "mean", "skip": 10})


def test_the_mean_of_rates_is_work_over_time():
    text = "rate 0\nrate 1\nrate 3\n"
    assert metrics(text, RATE | {"use": "mean", "skip": 1})["program_rate"] == 1.5


def test_a_steps_size_is_known_only_where_it_is_stated():
    output = TIME | {"use": "median"}
    assert metrics("took 2", output, seq_len=100).keys() == {"program_time_s", "step_time_s"}
    found = metrics("took 2", output, gpus=2, args="{micro_batch} {seq_len}")
    assert (found["samples_per_s"], found["tokens_per_s"]) == (8, 1024)
    found = metrics("rate 5", RATE, batch={"per_device": 4}, seq_len=100)
    assert (found["samples_per_s"], found["tokens_per_s"]) == (5, 500)
    assert metrics("took 2", TIME, batch={"per_device": 4}) == {"program_time_s": 2}


def test_a_last_step_far_from_the_others_gives_way_to_them():
    output = {"pattern": r"time ([\d.]+)ms", "kind": "time"}
    assert metrics(NANOGPT, output) == {"program_time_s": pytest.approx(0.9)}
    assert "the last match is 20 s" in warnings(NANOGPT, output)
    assert invalid(NANOGPT, output) == ""
    assert "use to median" in invalid(NANOGPT, output | {"use": "last"})
    rates = "rate 20\n" + "rate 100\n" * 5 + "rate 2000\n"
    assert metrics(rates, RATE)["program_rate"] == 100
    assert warnings("took 3 items\ntook 3.1 s\ntook 3 s", TIME) == ""
    assert warnings(took(9, 1, 1), TIME) == ""


@pytest.mark.parametrize("figures", [(1, 1, 1, 1, 1, 20), range(1, 11), (30, 20, 5)])
def test_a_last_time_that_may_be_a_total_counts_only_if_the_spec_says_so(figures):
    assert "if it is a total, set it to last" in invalid(took(*figures), TIME)
    stated = TIME | {"use": "last"}
    assert metrics(took(*figures), stated) == {"program_time_s": figures[-1]}
    assert invalid(took(*figures), stated) == "" != warnings(took(*figures), stated)


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("took 250ms", 0.25),
        ("took 250 ms 4000 tok/s", 0.25),
        ("took 250 Milliseconds.", 0.25),
        ("took 250 [ms]", 0.25),
        ("took 250µs", 0.00025),
        ("took 250 ns/op", 2.5e-7),
        ("took 2.5 min", 150),
        ("took 2 min 5 epochs", 2),
        ("took 2h", 7200),
        ("took (ms): 250", 0.25),
        ('"took_ms": 250,', 0.25),
        ("| took ms/batch 250 | loss", 0.25),
        ("data 12 ms took 3", 3),
        ("took 3 min 2.5 max 4", 3),
        ("took 3 h=512", 3),
        ("took 3 msg", 3),
        ("eta 5m took 3.5s", 3.5),
    ],
)
def test_a_time_is_read_in_the_unit_that_is_printed_beside_it(line, seconds):
    output = {"pattern": r"took\D*([\d.]*\d)", "kind": "time"}
    assert metrics(line, output) == {"program_time_s": pytest.approx(seconds)}


@given(st.lists(st.sampled_from(["1500ms", "1.5s", "1500000 us", "0.025 min", "1500"]), min_size=1))
def test_each_figure_has_its_own_unit_or_else_the_stated_one(tmp_path_factory, printed):
    path = tmp_path_factory.getbasetemp() / "units.log"
    path.write_text(took(*printed))
    values = read_figures(path, Output(**TIME, time_unit="ms")).values
    assert list(values) == pytest.approx([1.5] * len(printed))


def test_a_rate_is_read_per_the_unit_that_is_printed():
    assert metrics("rate 120 samples/min", RATE)["program_rate"] == 2
    assert metrics("rate 120 samples/s", RATE)["program_rate"] == 120


def test_a_unit_that_may_not_be_the_figures_must_be_stated():
    output = {"pattern": r"ms for step \d+: ([\d.]+)", "kind": "time"}
    with pytest.raises(HpcbenchError, match="time_unit"):
        metrics("ms for step 5: 250", output)
    assert metrics("ms for step 5: 250", output | {"time_unit": "ms"})["program_time_s"] == 0.25


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"took ([\d.]+)", "took 1:23.45"),
        (r"([\d.]+) total", "1:23.45 total"),
        (r"took ([\d.]+)", "took 1.2k"),
        (r"took ([\d.]+)", "took 1.2M/s"),
        (r"([\d.]+) s", "took -12.5 s"),
        (r"(\d+) s", "took 1,234 s"),
        (r"took ([\d.]+)", "took 3\ntook nan"),
        (r"time (\d+\.\d+)ms", "time 3.00ms\ntime infms"),
        (r"took (\S+)", "took NaN"),
        (r"([\d.]+)s", "real 1m30.5s"),
        (r"took (\d+)", "took 2 min 30 s"),
        (r"took ([\d,]+)", "took 5,000"),
    ],
)
def test_what_is_not_a_whole_figure_is_refused(pattern, text):
    with pytest.raises(
        HpcbenchError, match=r"only part|not a positive|set workload.output.decimal"
    ):
        metrics(text, {"pattern": pattern, "kind": "time"})


@pytest.mark.parametrize(
    ("pattern", "text", "seconds"),
    [
        (r"took (\S+)", "took 1:23.45", 83.45),
        (r"took (\S+)", "took 1.5K", 1500),
        (r"step \d+:([\d.]+)", "step 5:10.5", 10.5),
        (r"took-([\d.]+)", "took-2.5", 2.5),
        (r"([\d.]+) s", "INFO loss nan, 2.5 s\nINFO done", 2.5),
        (r"took ([\d.]+)", "took \x1b[1m2.5\x1b[0m\r\n", 2.5),
        (r"took ([\d,.]+)", "took 2,5, loss 3", 2.5),
    ],
)
def test_whole_figures_in_odd_places(pattern, text, seconds):
    assert metrics(text, {"pattern": pattern, "kind": "time"}) == {"program_time_s": seconds}


@given(st.integers(0, 40), st.integers(1, 9))
def test_a_line_of_any_length_gives_each_figure_once(tmp_path_factory, padding, digits):
    path = tmp_path_factory.getbasetemp() / "long.log"
    figure, gap = "7" * digits, " " * 997
    path.write_text(" " * (2**16 - 4100 - padding) + f"rate {figure}{gap}" * 80)
    assert list(read_figures(path, Output(**RATE)).values) == [float(figure)] * 80


def test_memory_does_not_grow_with_a_line():
    Path("log").write_text("x" * 2**23 + " rate 5\n" + "rate 5\n" * 20_000)
    tracemalloc.start()
    figures = read_figures(Path("log"), Output(**RATE))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(figures.values) == 20_001
    assert peak < 2**20


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("{pattern: '(a{99999999999})', kind: time}", "is not a regular expression"),
        ("megatorn", "did you mean megatron"),
        ("{pattern: (1), kind: time, per: device}", "applies only with kind: throughput"),
        ("{preset: tqdm, per: device}", "all devices take each step"),
    ],
)
def test_bad_settings(tmp_path, output, reason):
    assert reason in refusal(tmp_path, f"workload:\n  command: x\n  output: {output}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "line", "efficiency"),
    [
        ("torchtitan", "f'step: 1 loss: 2 tps: {(5000, 4800)[n]:,}'", "96.0%"),
        ("tqdm", "f'100%|##| 40/40 [00:10<00:00, {(4, 3.8)[n]:.2f}it/s]'", "95.0%"),
    ],
)
def test_weak_scaling_from_a_printed_figure(preset, line, efficiency):
    code = f"import sys; n = int(sys.argv[1]) - 1; print({line})"
    command = [sys.executable, "-S", "-c", code, "{gpus}"]
    workload = {"command": command, "output": preset, "device": "cpu", "seq_len": 1000}
    bench = Bench(workload=workload, batch={"per_device": 2}, grid={"gpus": [1, 2]})
    bench.submit(local=True)
    assert efficiency in cli("analyze", bench.folder, "--tokens", "1B").stdout
