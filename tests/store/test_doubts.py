"""What a warning means for a result's figures, in new results and in those of older releases."""

import pytest

from hpcbench.probe.settings import STOPPED
from hpcbench.store.attempt_files import note_wake_up, was_suspended
from hpcbench.store.doubts import judged
from hpcbench.store.folder import Attempt
from support.results import empty_campaign, finish, simulated

EVEN = [1.0] * 30


def stored(folder, release, check=None, message="", times=EVEN, error=0.01, **fields):
    campaign = empty_campaign(folder, grid={"gpus": 4, "cpus_per_gpu": 1})
    (run,) = campaign.runs
    figures = simulated(run) | {"steps": {"time_s": times}}
    figures["metrics"]["step_time_error"] = error
    warnings = [{"check": check, "message": message}] if check else []
    versions = {"hpcbench": release}
    return Attempt(
        finish(campaign, run, **figures, warnings=warnings, versions=versions, **fields), 1
    )


@pytest.fixture(params=["new", "released"])
def result_with(request, tmp_path):
    def result(*arguments, **options):
        if request.param == "released":
            return stored(tmp_path, "0.2.0", *arguments, **options).result()
        attempt = stored(tmp_path, "9.0.0", *arguments, **options)
        return judged(attempt.result(), attempt.folder, None)

    return result


@pytest.mark.parametrize(
    ("check", "facts", "is_kept_out"),
    [
        ("short", {}, False),
        ("short", {"times": [1.0] * 2, "error": None}, True),
        ("imprecise", {"error": 0.1}, False),
        ("imprecise", {"error": 0.8}, True),
        ("drift", {"times": [1 + step / 100 for step in range(30)]}, False),
        ("drift", {"times": [4 - step / 10 for step in range(30)]}, True),
        ("mixed-devices", {}, True),
        ("gc", {}, False),
    ],
)
def test_a_speed_that_is_probably_wrong_is_kept_out(result_with, check, facts, is_kept_out):
    result = result_with(check, **facts)
    assert (result.invalid, bool(result.kept_out)) == ([], is_kept_out)


@pytest.mark.parametrize(("check", "key"), [("mfu", "mfu"), ("other-collectives", "comm_share")])
def test_another_figure_that_is_probably_wrong_is_null_with_the_reason(result_with, check, key):
    result = result_with(check, "the reason")
    assert (getattr(result.metrics, key), result.unknown[key]) == (None, "the reason")
    assert result.metrics.samples_per_s and not result.kept_out


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("suspended", "the job was suspended for a time, which its figures may include"),
        ("short", "the run ended during warm-up; it has only 1 timed step"),
        ("printed-figure", "workload.output: the figure is printed with `ms`, but is read as"),
        ("lost-steps", "training steps were seen, but the process ended without"),
    ],
)
def test_what_a_release_only_warned_of_is_invalid(tmp_path, release, check, message):
    attempt = stored(tmp_path, release, check, message)
    assert attempt.valid_result() is None
    assert [finding.message for finding in attempt.result().invalid] == [message]


@pytest.mark.parametrize(("skipped", "is_kept_out"), [(1, False), (20, True)])
def test_a_released_run_that_skipped_many_updates(tmp_path, skipped, is_kept_out):
    message = f"fp16 overflow skipped {skipped} of 30 timed updates"
    result = stored(tmp_path, "0.2.0", "skipped-steps", message).result()
    assert bool(result.kept_out) == is_kept_out


def test_a_released_throughput_of_miscounted_samples_is_null(tmp_path):
    message = "if it trains on 8 samples, the throughput is too low"
    assert stored(tmp_path, "0.2.0", "batch", message).result().metrics.samples_per_s is None


@pytest.mark.parametrize(("job_id", "checks"), [(None, ["few-cores"]), ("7", [])])
def test_a_released_local_run_with_more_ranks_than_cores(tmp_path, job_id, checks):
    result = stored(tmp_path, "0.2.0", job_id=job_id, hardware={"node_cpus": 2}).result()
    assert [finding.check for finding in result.kept_out] == checks


def test_the_wake_up_before_a_stop_is_no_suspension(tmp_path):
    assert not was_suspended(tmp_path)
    note_wake_up(tmp_path)
    assert was_suspended(tmp_path)
    (tmp_path / STOPPED).touch()
    assert not was_suspended(tmp_path)
    note_wake_up(tmp_path)
    assert was_suspended(tmp_path)
