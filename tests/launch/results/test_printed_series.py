"""Printed figures that are not one steady number: made-up values, in real programs' formats."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.launch.results.printed_figures import FigureReader, read_figures
from hpcbench.launch.results.printed_result import Program, printed_measurement
from hpcbench.spec.output import Output

MEGATRON = {"preset": "megatron"}
TIME = {"pattern": r"time:? ?([\d.]+)", "kind": "time", "use": "median"}


def megatron(step, seconds, batch=64, skipped=0):
    return (
        f" iteration {step:8d}/ 900 | elapsed time per iteration (ms): {1000 * seconds:.1f} |"
        f" global batch size: {batch:5d} | number of skipped iterations: {skipped:3d} |"
    )


def rate(pattern, **keys):
    return {"pattern": pattern, "kind": "throughput", "unit": "tokens", "use": "median"} | keys


def timed(lines, output, **program):
    Path("log").write_text("".join(f"{line}\n" for line in lines))
    return printed_measurement(Program(**{"devices": 1} | program), Output(**output), [Path("log")])


def metrics(*arguments, **program):
    found = timed(*arguments, **program)
    assert found.invalid == []
    return found.metrics


def refusal(*arguments, **program):
    (finding,) = timed(*arguments, **program).invalid
    return str(finding)


def test_of_a_batch_that_ramps_up_the_last_size_counts():
    batches = [16] * 20 + [32] * 6 + [48] * 3 + [64]
    lines = [megatron(n, 0.2 + batch / 60, batch) for n, batch in enumerate(batches, 1)]
    found = metrics(lines, MEGATRON)
    assert (found.step_time_s, found.samples_per_s) == pytest.approx((1, 48))
    unfinished = ["  global_batch_size ........ 1024", *lines]
    assert "--rampup-batch-size" in refusal(unfinished, MEGATRON)


@pytest.mark.parametrize("batches", [[8, 40, 24, 16, 32] * 4, range(8, 200, 8)])
def test_each_time_is_paired_with_its_own_batch(batches):
    lines = [
        f"step {n} global_batch_size={size} time {size / 50}" for n, size in enumerate(batches)
    ]
    assert metrics(lines, TIME | {"cumulative": False}).samples_per_s == pytest.approx(50)


@pytest.mark.parametrize("name", ["bsz=", "curriculum seqlen: "])
def test_a_size_that_ramps_up_and_is_not_the_global_batch(name):
    sizes = [8] * 12 + [16] * 4
    lines = [f"{name}{size} time {size / 10} tps {100 * size}" for size in sizes]
    assert "grows from 8 to 16" in refusal(lines, TIME)
    assert metrics(lines, rate(r"tps (\d+)")).tokens_per_s == 1600


@pytest.mark.parametrize(
    "skipping",
    [
        lambda n, skips: f"step {n} skipped={min(n, 15)}",
        lambda n, skips: f"step {n} skipped: {int(skips)}",
        lambda n, skips: f'{{"step": {n}, "overflow": {str(skips).lower()}}}',
        lambda n, skips: "OVERFLOW! Rank 0 Skipping step.\n" * skips + f"step {n}",
        lambda n, skips: f"iteration {n} | number of skipped iterations: {int(skips)} |",
    ],
)
def test_steps_that_skipped_their_update_do_not_count(skipping):
    lines = [f"{skipping(n, n <= 15)} time {0.6 if n <= 15 else 0.9}" for n in range(1, 21)]
    assert metrics(lines, TIME).step_time_s == 0.9


def test_a_run_in_which_every_update_was_skipped():
    lines = [megatron(n, 0.7, skipped=1) for n in range(1, 20)]
    assert "skipped its update" in refusal(lines, MEGATRON)


def test_one_skipped_update_in_a_long_interval_is_part_of_training():
    lines = [megatron(100 * n, 2, skipped=1) for n in range(1, 9)]
    assert metrics(lines, MEGATRON).step_time_s == 2


@pytest.mark.parametrize(
    ("every", "ranks", "epoch"), [(1, 1, 99), (10, 1, 99), (1, 4, 99), (5, 1, 8)]
)
def test_a_running_total_gives_its_differences(every, ranks, epoch):
    steps = [every * (1 + n % epoch) for n in range(30) for _ in range(ranks)]
    lines = [f"step:{step}/500 loss:4.0 time:{250 * step}ms" for step in steps]
    assert metrics(lines, TIME).step_time_s == pytest.approx(0.25)


@pytest.mark.parametrize("line", ["step {n} time {s:.2f}", "time {s:.2f}"])
def test_times_that_only_rise_need_the_spec_to_say_what_they_are(line):
    lines = [line.format(n=n, s=60 + n / 10) for n in range(25)]
    assert "workload.output.cumulative" in refusal(lines, TIME)
    assert metrics(lines, TIME | {"cumulative": True}).step_time_s == pytest.approx(0.1)
    assert metrics(lines, TIME | {"cumulative": False}).step_time_s == pytest.approx(61.25)


def test_a_few_slow_steps_after_a_long_compilation_may_be_a_total():
    lines = [f"step {n} time {total}" for n, total in enumerate((600, 661, 719, 780))]
    assert "workload.output.cumulative" in refusal(lines, TIME)


def test_a_total_of_work_is_no_throughput():
    lines = [f"step {n} tokens {4096 * n}" for n in range(1, 60)]
    assert "running total" in refusal(lines, rate(r"tokens (\d+)"))


def test_an_average_that_still_holds_the_warm_up_is_refused():
    lines = [f"step {n} tps {1000 * n / (30 + n):.1f}" for n in range(1, 60)]
    assert "average since the start" in refusal(lines, rate(r"tps (\S+)"))


def test_noisy_steps_are_taken_for_nothing_else():
    noise = random.Random(1)
    for _ in range(60):
        count = noise.randint(1, 30)
        lines = [f"step {n} time {noise.uniform(0.9, 1.1):.3f}" for n in range(count)]
        assert metrics(lines, TIME).step_time_s == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("line", "pattern", "total"),
    [
        ("loss: 2.0 | tokens_per_sec_per_gpu: 5.0e+02", r"per_gpu: (\S+)", 4000),
        ("step 1, 500 tokens/s/GPU, mfu 0.3", r"(\d+) tokens", 4000),
        ("step: 1, Tokens/s/device: 500, loss: 2", r"device: (\d+)", 4000),
        ("speed 500 tok/s per chip", r"speed (\d+)", 4000),
        ("tokens/s/node: 500", r": (\d+)", 1000),
        ("mem 12 GB/gpu tps: 500", r"tps: (\d+)", 500),
        ("tps 500 samples/s/gpu 3", r"tps (\d+)", 500),
        ("3 samples/s/gpu 500 tokens/s", r"(\d+) tokens", 500),
        ("3 samples/s/gpu tps: 500", r"tps: (\d+)", 500),
        ("per_device_batch: 4, tps: 500", r"tps: (\d+)", 500),
    ],
)
def test_a_rate_is_whose_its_name_says(line, pattern, total):
    assert metrics([line] * 4, rate(pattern), devices=8, nodes=2).tokens_per_s == total


def test_a_name_that_contradicts_the_spec():
    output = rate(r"gpu: (\d+)", per="job")
    assert "named as one device's" in refusal(["tps/gpu: 500"] * 4, output, devices=2)


@pytest.mark.parametrize("keys", [{}, {"per": "device"}, {"use": "last"}])
def test_of_the_jobs_rate_and_a_devices_only_one_counts(keys):
    lines = ["throughput/tokens_per_sec: 2000", "throughput/device/tokens_per_sec: 500"] * 9
    assert metrics(lines, rate(r"sec: (\d+)", **keys), devices=4).tokens_per_s == 2000


@pytest.mark.parametrize("between", ["\n", ", "])
def test_a_pattern_that_matches_two_figures(between):
    lines = [f"step {n} data_time 0.1{between}step_time 0.5" for n in range(12)]
    assert "matches two figures" in refusal(lines, TIME)


def test_rare_figures_of_another_name():
    lines = [f"train step {n} time 0.5" for n in range(12)]
    assert metrics([*lines, *["eval step 1 time 0.1"] * 40], TIME).step_time_s == 0.5
    assert metrics([*lines, "total time 60"], TIME).step_time_s == 0.5
    assert "two figures" in refusal([*lines, "total time 60"], TIME | {"use": "mean"})


@given(st.lists(st.integers(1, 300), max_size=12))
def test_a_log_that_grows_in_any_pieces_reads_as_the_whole(tmp_path_factory, lengths):
    path, output = tmp_path_factory.getbasetemp() / "growing.log", Output(**TIME)
    ends = ["\n", "\r\n", "\r"]
    data = "".join(f"step {n} time {n + 10}.5µs{ends[n % 3]}" for n in range(40)).encode()
    reader, written = FigureReader(output), 0
    for length in [*lengths, len(data)]:
        written += length
        path.write_bytes(data[:written])
        reader.follow(path)
    assert reader.figures() == read_figures(path, output)
    assert reader.count == 40
