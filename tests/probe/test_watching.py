"""Communication found by watching collectives, on two real ranks."""

import json

import pytest

from hpcbench.launch.results import rank_reports
from support.ranks import checks, errors_in, result_in, run_attempts, write_job
from support.split_scripts import BATCH
from support.wrapped_scripts import DELAY_S, WEIGHT_BYTES, WIDTH

pytestmark = pytest.mark.slow

TIMED = ["by_hand", "hidden", "tensor_parallel", "pipeline", "collectives_in_a_pause"]
CHECKED = ["ddp_against_skipped_sync", "fsdp_against_skipped_sync"]
WEIGHTS = ["weights_ddp", "weights_fsdp", "weights_tensor_parallel", "weights_by_hand"]
DYING = ["dies_in_a_watched_step", "dies_timing_collectives"]
SCRIPTS = [*TIMED, *CHECKED, *WEIGHTS, *DYING]
SCRIPTS += ["no_collectives", "watching_fails", "untouched_window"]


def about(delays):
    return pytest.approx(delays * DELAY_S, abs=DELAY_S / 4)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("watched")
    for name in SCRIPTS:
        measure = {"warmup_steps": 2, "steps": 4, "communication_steps": 4}
        write_job(root / name, ranks=2, measure=measure, batch={"per_device": 2})
    run_attempts(2, "watched_scripts", [root / name for name in SCRIPTS])
    assert {name: errors_in(root / name) for name in SCRIPTS} == dict.fromkeys(SCRIPTS, "")
    return root


def seen(folder, rank=0):
    return json.loads((folder / f"seen-{rank}.json").read_text())


def parts(result):
    return [(rank.compute_s, rank.comm_s, rank.comm_wait_s) for rank in result.observed.ranks]


@pytest.mark.parametrize("name", TIMED)
def test_the_parts_of_each_ranks_step_add_up(root, name):
    for rank in result_in(root / name).observed.ranks:
        whole_s = rank.data_wait_s + rank.compute_s + rank.comm_s + rank.comm_wait_s
        assert whole_s == pytest.approx(rank.step_time_s)


def test_all_reduces_by_hand_are_told_from_the_wait_for_a_later_rank(root):
    result = result_in(root / "by_hand")
    assert parts(result) == [(about(1), about(1), about(1)), (about(2), about(1), about(0))]
    assert (result.metrics.comm_s, result.straggler.rank) == (about(1), 1)
    assert [rank.input_elements for rank in result.observed.ranks] == [2 * WIDTH, 4 * WIDTH]
    (found,) = result.exchanges
    assert (found.name, found.ranks, found.nodes) == ("all-reduce", 2, 1)
    assert (found.calls, found.bytes, found.time_s) == (2, WEIGHT_BYTES, about(1))
    assert result.metrics.overlap_share < 0.2 and found.alone_s > 0


def test_a_wait_that_compute_hides_costs_nothing(root):
    assert parts(result_in(root / "hidden")) == [(about(2), about(0), about(0))] * 2


def test_the_functional_collectives_of_tensor_parallelism_are_seen(root):
    result = result_in(root / "tensor_parallel")
    assert parts(result) == [(about(0), about(1), about(1)), (about(1), about(1), about(0))]
    assert [(x.name, x.calls, x.bytes) for x in result.exchanges] == [
        ("all-reduce", 1, 2 * WIDTH * 4)
    ]


def test_a_pipelines_bubble_is_a_wait_and_no_transfer(root):
    result = result_in(root / "pipeline")
    assert parts(result) == [(about(1), about(0), about(1))] * 2
    assert {x.name: (x.calls, x.bytes) for x in result.exchanges} == dict.fromkeys(
        ["send", "recv"], (1, 400)
    )


def test_collectives_in_a_pause_are_in_no_step(root):
    result = result_in(root / "collectives_in_a_pause")
    assert [x.name for x in result.exchanges] == ["all-reduce"]
    assert result.metrics.comm_s == about(0)


@pytest.mark.parametrize("name", CHECKED)
def test_communication_is_what_a_step_gains_without_gradient_sync(root, name):
    gain_s = seen(root / name)["gain_s"]
    assert gain_s > 0.8 * DELAY_S
    assert result_in(root / name).metrics.comm_s == pytest.approx(gain_s, rel=0.2)


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_weights_equal_those_of_an_unmeasured_run_bit_for_bit(root, name):
    assert result_in(root / name).metrics.comm_s > 0
    for rank in (0, 1):
        unmeasured, measured = seen(root / name, rank)["weights"]
        assert measured == unmeasured


def test_nothing_is_watched_in_the_window_or_after_the_extra_steps(root):
    expected = [False] * 6 + [True] * 5 + [False]
    assert seen(root / "untouched_window") == {"watched": expected, "restored": True}


@pytest.mark.parametrize(("name", "was_watched"), list(zip(DYING, [False, True], strict=True)))
def test_ranks_that_die_after_the_window_leave_its_figures(root, name, was_watched):
    assert rank_reports.final_reports(root / name, 2) == []
    assert len(rank_reports.last_reports(root / name, 2, exited_with_0=False)) == 2
    result = result_in(root / name)
    assert (result.invalid, checks(result.warnings)) == ([], {"late-error"})
    assert (result.metrics.samples, result.observed.dtype) == (16, "fp32")
    assert (result.metrics.comm_s is not None) == was_watched


@pytest.mark.parametrize(
    ("name", "reason"),
    [("no_collectives", "made no collective"), ("watching_fails", "could not be watched")],
)
def test_what_cannot_be_watched_is_null_with_the_reason(root, name, reason):
    result = result_in(root / name)
    assert (result.metrics.samples, result.metrics.comm_s) == (16, None)
    assert reason in result.unknown["comm_share"]


def test_a_mesh_on_two_nodes_is_watched_and_timed_group_by_group(tmp_path):
    names = ["fsdp_and_tp", "pipeline_and_fsdp"]
    measure = {"warmup_steps": 2, "steps": 2, "communication_steps": 2}
    sections = {"measure": measure, "batch": {"per_device": BATCH}, "slurm": {"gpus_per_node": 2}}
    run_attempts(4, "split_scripts", [write_job(tmp_path / n, ranks=4, **sections) for n in names])
    for name, own_kind in zip(names, ["all-reduce", "send"], strict=True):
        result = result_in(tmp_path / name)
        by_kind = {exchange.name: exchange for exchange in result.exchanges}
        assert {"all-gather", "reduce-scatter", own_kind} <= by_kind.keys(), result.unknown
        assert by_kind["reduce-scatter"].ranks == 2 and by_kind["reduce-scatter"].alone_s > 0
        assert result.metrics.node_allreduce_latency_s != result.metrics.allreduce_latency_s
        assert result.metrics.node_allreduce_bytes_per_s > 0
