"""The Recorder in one process, inside a job and outside."""

import gc
import itertools
import json
import resource
import subprocess
import sys
import time

import pytest
import torch
import torch.utils.checkpoint

from hpcbench import InputError, Recorder
from hpcbench.probe import stopping
from hpcbench.probe.settings import PROGRESS
from hpcbench.store.job import RESULT
from support.ranks import (
    checks,
    enter_job,
    has_result,
    result_in,
    write_job,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path, monkeypatch):
    def start(workload=None, **measure):
        write_job(tmp_path, measure=measure, workload=workload)
        enter_job(monkeypatch, tmp_path)
        return tmp_path

    return start


def test_outside_a_job_it_only_prints_and_needs_no_torch(tmp_path):
    script = """
import sys
from hpcbench import Recorder
with Recorder() as recorder:
    for last in recorder.timed(range(3000)):
        recorder.step(samples=16, tokens=2048)
assert last == 2999 and not {"torch", "numpy", "submitit"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"samples/s" in done.stdout and b"tokens/s" in done.stdout
    assert not list(tmp_path.iterdir())


def test_a_program_timed_by_the_wall_clock_is_not_cut_short(job):
    folder = job({"timing": "wall"}, steps=2)
    with Recorder() as recorder:
        for _ in recorder.timed(range(50)):
            recorder.step(samples=1)
    assert not recorder.done and not has_result(folder)


def test_a_failed_script_leaves_no_result(job):
    folder = job(steps=2)
    with pytest.raises(ZeroDivisionError), Recorder() as recorder:
        recorder.step(samples=1)
        raise ZeroDivisionError
    assert not has_result(folder)


def test_a_clean_exit_inside_the_block_does(job):
    folder = job(warmup_steps=1, steps=50)
    with pytest.raises(SystemExit), Recorder() as recorder:
        for _ in range(5):
            recorder.step(samples=1)
        sys.exit(0)
    assert checks(result_in(folder).warnings) == {"short"}


def test_a_script_without_steps_is_invalid(job):
    folder = job()
    with Recorder() as recorder:
        list(recorder.timed(range(3)))
    result = result_in(folder)
    assert (checks(result.invalid), result.metrics.samples_per_s) == ({"no-steps"}, None)


@pytest.mark.parametrize("timed", [True, False])
def test_an_endless_loop_is_ended(job, monkeypatch, timed):
    monkeypatch.setattr(stopping, "_GRACE_S", 0.01)
    folder = job(warmup_steps=1, steps=5)
    with Recorder() as recorder:
        while True:
            for _ in recorder.timed(range(2)) if timed else range(2):
                recorder.step(samples=1)
    assert result_in(folder).metrics.samples == 5


def test_pauses_and_the_time_between_epochs_are_left_out(job):
    folder = job(warmup_steps=0, epochs=2)
    with Recorder() as recorder:
        time.sleep(0.4)
        for epoch in range(3):
            for _ in recorder.timed(range(2)):
                time.sleep(0.01)
                recorder.mark("forward")
                with recorder.paused():
                    time.sleep(0.2 * (epoch == 0))
                recorder.step(samples=1)
            time.sleep(0.4 * (epoch == 0))
    result = result_in(folder)
    assert (result.steps.stopped_by, result.metrics.samples) == ("epochs", 4)
    assert 0.04 <= sum(result.steps.forward_s) <= result.metrics.time_to_solution_s < 0.4


def test_auto_mode_stops_before_the_deadline(job, monkeypatch):
    folder = job(target_error=1e-9, max_steps=10**9)
    monkeypatch.setenv("HPCBENCH_STARTED", str(time.time() - 1))
    monkeypatch.setenv("HPCBENCH_DEADLINE", str(time.time() + 5.5))
    with Recorder() as recorder:
        for _ in recorder.timed(itertools.count()):
            time.sleep(0.002)
            recorder.step(samples=1)
    result = result_in(folder)
    assert (result.steps.stopped_by, checks(result.warnings)) == ("time-limit", {"imprecise"})
    assert any("time limit ended the run" in warning.message for warning in result.warnings)
    assert result.metrics.startup_s >= 1


def test_warm_up_outlasts_prefetched_batches_and_the_search_for_a_loss_scale(job):
    folder = job(steps=3)
    with Recorder() as recorder:
        loader = torch.utils.data.DataLoader(range(99), num_workers=1, prefetch_factor=12)
        for _ in recorder.timed(loader):
            recorder.step(samples=1)
    assert len(result_in(folder).steps.warmup_time_s) > 12
    (folder / RESULT).unlink()
    with Recorder() as recorder:
        for step in recorder.timed(range(99)):
            recorder.measurement.step(1, skipped=step < 9)
    assert len(result_in(folder).steps.warmup_time_s) > 9


def test_compile_time_is_reported_apart(job):
    folder = job(steps=3)
    model = torch.compile(torch.nn.Linear(2, 2), backend="eager")
    with Recorder(model) as recorder:
        for batch in recorder.timed([torch.ones(2)] * 99):
            model(batch)
            recorder.step(samples=1)
    result = result_in(folder)
    assert result.metrics.compile_s > 0 and result.observed.dtype == "fp32"
    assert not model._orig_mod._forward_hooks


class Checkpointed(torch.nn.Linear):
    def __init__(self, breaks):
        super().__init__(2, 2)
        self.block, self.breaks = torch.nn.Sequential(torch.nn.Linear(2, 2)), breaks

    def forward(self, batch):
        hidden = torch.utils.checkpoint.checkpoint(self.block, batch, use_reentrant=False)
        if self.breaks:
            torch._dynamo.graph_break()
        return hidden.float().sum()


@pytest.mark.parametrize("breaks", [0, 1])
def test_only_the_model_itself_breaks_its_graph(job, breaks):
    folder, graphs = job(warmup_steps=1, steps=2), []
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    model = torch.compile(Checkpointed(breaks), backend=lambda graph, _: graphs.append(0) or graph)
    with Recorder(model) as recorder:
        for batch in recorder.timed([torch.ones(1, 2)] * 9):
            with torch.autocast("cpu", torch.bfloat16):
                model(batch).backward()
            recorder.step(samples=1)
    observed = result_in(folder).observed
    assert (len(graphs), observed.graph_breaks, observed.dtype) == (1 + breaks, breaks, "bf16")


def test_the_precision_is_that_of_training_and_not_of_validation(job):
    folder, model = job(steps=3), torch.nn.Linear(2, 2)
    with Recorder(model) as recorder:
        for batch in recorder.timed([torch.ones(1, 2)] * 99):
            model(batch)
            with recorder.paused("validation"), torch.no_grad(), torch.autocast("cpu"):
                model(batch)
            recorder.step(samples=1)
    assert result_in(folder).observed.dtype == "fp32"


@pytest.mark.parametrize(
    ("batch", "given", "counted", "warning"),
    [
        ({"per_device": 4, "grad_accum": 2}, 8, 8, None),
        ({"per_device": 4, "grad_accum": 2}, 4, 8, "8 are counted"),
        ({"per_device": 16}, 8, 8, "a step had 8 samples, not the spec's 16"),
        ({}, 6, 6, None),
    ],
)
def test_samples_are_checked_against_the_batches_and_the_spec(
    tmp_path, monkeypatch, batch, given, counted, warning
):
    write_job(tmp_path, measure={"warmup_steps": 1, "steps": 3}, batch=batch)
    enter_job(monkeypatch, tmp_path)
    with Recorder() as recorder:
        for number, _ in enumerate(recorder.timed([{"x": torch.ones(4, 3)}] * 99), 1):
            if number % 2 == 0:
                recorder.step(samples=given, tokens=3 * given)
    result = result_in(tmp_path)
    assert (result.observed.global_batch, result.metrics.samples) == (counted, 3 * counted)
    assert result.metrics.tokens == (9 * given if given == counted else None)
    found = [str(finding) for finding in result.warnings if finding.check == "batch"]
    assert [warning in message for message in found] == [True] * bool(warning)


def test_samples_that_agree_with_neither_the_batches_nor_the_spec_are_null(tmp_path, monkeypatch):
    write_job(tmp_path, measure={"warmup_steps": 1, "steps": 3}, batch={"per_device": 3})
    enter_job(monkeypatch, tmp_path)
    with Recorder() as recorder:
        for number, _ in enumerate(recorder.timed([{"x": torch.ones(4, 3)}] * 99), 1):
            if number % 2 == 0:
                recorder.step(samples=4, tokens=12)
    result = result_in(tmp_path)
    assert (result.metrics.samples_per_s, result.metrics.tokens_per_s) == (None, None)
    assert "2 batches of 4" in result.unknown["samples_per_s"] and result.metrics.step_time_s


@pytest.mark.parametrize(("given", "counted"), [(4, 12), (1, None), (32, None)])
def test_samples_are_checked_against_a_loaders_batch_size(job, given, counted):
    folder = job(warmup_steps=1, steps=3)
    loader = torch.utils.data.DataLoader([{"x": torch.ones(3)}] * 99, batch_size=4)
    with Recorder() as recorder:
        for _ in recorder.timed(loader):
            recorder.step(samples=given)
    result = result_in(folder)
    assert result.metrics.samples == counted
    assert ("samples" in checks(result.warnings)) == (counted is None)


def test_weights_that_lack_operators_cost_no_result(job):
    folder, model = job(warmup_steps=1, steps=2), torch.nn.Linear(2, 2)
    model.sparse = torch.nn.Parameter(torch.eye(2).to_sparse())
    model.offloaded = torch.nn.Linear(2, 2, device="meta")
    model.unused = torch.nn.LazyLinear(2)
    with Recorder(model) as recorder:
        for _ in recorder.timed(range(9)):
            recorder.step(samples=1)
    assert (result_in(folder).invalid, result_in(folder).parameters) == ([], 16)


def test_outside_a_job_the_model_gets_no_hook_that_a_pickle_would_keep():
    model = torch.nn.Linear(2, 2)
    with Recorder(model):
        assert not model._forward_hooks


def test_unknown_samples_leave_the_step_time(job):
    folder = job(warmup_steps=1, steps=3)
    with Recorder() as recorder:
        recorder.measurement.notes.unknown["samples_per_s"] = "no batch was seen"
        while not recorder.done:
            recorder.measurement.step(None)
    result = result_in(folder)
    assert (result.invalid, result.metrics.samples_per_s) == ([], None)
    assert result.metrics.step_time_s > 0 and "data_wait_share" in result.unknown
    assert "samples_per_s is unknown: no batch was seen" in (folder / "node-0.log").read_text()


def test_the_garbage_collectors_pauses_are_timed(job):
    folder, spent, callbacks = job(warmup_steps=1, steps=2), [], len(gc.callbacks)
    with Recorder() as recorder:
        for _ in recorder.timed(range(9)):
            start = time.perf_counter()
            gc.collect()
            spent.append(time.perf_counter() - start)
            recorder.step(samples=1)
    assert result_in(folder).metrics.gc_s == pytest.approx(sum(spent[1:]) / 2, rel=0.3)
    assert len(gc.callbacks) == callbacks


def train_a_layer(*, tell_the_model=True, optimize=True):
    model = torch.nn.Linear(128, 128)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with Recorder(model if tell_the_model else None) as recorder:
        for batch in recorder.timed([torch.ones(1, 128)] * 9):
            model(batch).sum().backward()
            if optimize:
                optimizer.step()
            recorder.step(samples=1)


@pytest.mark.parametrize("name", [None, "not made yet"])
def test_a_checkpoint_leaves_nothing_behind(job, tmp_path, name):
    folder = job(warmup_steps=1, steps=2, checkpoint=str(tmp_path / name) if name else "yes")
    train_a_layer()
    checkpoint = result_in(folder).checkpoint
    assert checkpoint.bytes == pytest.approx(2 * 4 * 128 * 129, rel=0.05)
    assert checkpoint.folder == str(folder)
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".progress")}
    assert names - {PROGRESS} == {"job.json", "node-0.log", RESULT}


@pytest.mark.parametrize(
    ("where", "options", "reason"),
    [
        ("no/such/folder", {}, "no/such/folder: No such file or directory"),
        ("job.json", {}, "job.json: Not a directory"),
        (".", {"tell_the_model": False}, "write Recorder(model)"),
        (".", {"optimize": False}, "no torch.optim.Optimizer made a step"),
    ],
)
def test_a_checkpoint_that_fails_costs_no_result(job, tmp_path, where, options, reason):
    folder = job(warmup_steps=1, steps=2, checkpoint=str(tmp_path / where))
    train_a_layer(**options)
    result = result_in(folder)
    assert (result.checkpoint, result.metrics.samples) == (None, 2)
    assert [reason in w.message for w in result.warnings if w.check == "no-checkpoint"] == [True]


def test_a_write_that_fails_midway_is_explained(job):
    folder = job(warmup_steps=1, steps=2, checkpoint=True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        train_a_layer()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert any(w.message.endswith("File too large") for w in result_in(folder).warnings)


def test_memory_is_told_by_stage(job):
    folder = job(warmup_steps=0, steps=1)
    with Recorder() as recorder:
        torch.ones(2**26)  # 256 MiB, before training
        for _ in recorder.timed(range(9)):
            torch.ones(2**25)
            recorder.step(samples=1)
    memory = result_in(folder).memory
    assert memory["train"].host_peak_delta == pytest.approx(2**27, rel=0.2)
    assert memory["train"].host_rss_delta < 2**25
    assert memory["init"].host_peak > memory["train"].host_peak
    assert memory["train"].device_peak is None


def test_progress_moves_with_the_steps_and_stands_still_without(job):
    path = job(warmup_steps=1, steps=9) / PROGRESS
    with Recorder() as recorder:
        for _ in range(3):
            recorder.step(samples=1)
        for _ in range(600):
            if path.exists() and json.loads(path.read_text())["step"] == 3:
                break
            time.sleep(0.05)
        seen = json.loads(path.read_text())
        time.sleep(1.2)
        assert json.loads(path.read_text()) == seen
    assert (seen["phase"], seen["step"], seen["of"]) == ("measuring", 3, 10)


def test_misuse_is_explained():
    with pytest.raises(InputError, match="with Recorder"):
        Recorder().step(samples=1)
    with pytest.raises(InputError, match="did you mean forward"), Recorder() as recorder:
        recorder.mark("forwards")
