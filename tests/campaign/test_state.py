"""Reading squeue and sacct, and deciding a state from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.campaign.tracking.state import GRACE_S, Observation, decide
from hpcbench.slurm import queue
from hpcbench.slurm.queue import QueueRow, expand_ids, parse_accounts, parse_queue
from hpcbench.store.attempt_files import Ended, Started
from hpcbench.units import parse_figure

STARTED = Started(time=0, hosts=("n1",))
any_row = st.none() | st.builds(
    QueueRow, st.sampled_from(sorted(queue.PENDING | queue.RUNNING | queue.ENDED))
)
observations = st.builds(
    Observation,
    queued=any_row,
    accounted=any_row,
    accounts_problem=st.sampled_from(["", "slurmdbd is down"]),
    started=st.sampled_from([None, STARTED]),
    cancelled=st.booleans(),
    job_began=st.booleans(),
    others_started=st.booleans(),
    quiet_s=st.floats(0, 2 * GRACE_S),
)


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        ("12_[0-6:2]", [0, 2, 4, 6]),
        ("12_[1,4-6%2]", [1, 4, 5, 6]),
        ("12_[3]", [3]),
        ("12_[1,4-...", [1]),
    ],
)
def test_array_ranges(text, indices):
    assert expand_ids(text) == [f"12_{index}" for index in indices]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9), st.integers(1, 3)), min_size=1))
def test_ranges_expand_to_their_members(spans):
    text = ",".join(f"{start}-{start + length}:{step}" for start, length, step in spans)
    members = [n for start, length, step in spans for n in range(start, start + length + 1, step)]
    assert expand_ids(f"7_[{text}%4]") == [f"7_{n}" for n in members]


def test_sacct_rows():
    found = parse_accounts(
        "12_0|NODE_FAIL|00:01:00|2026-12-25T10:00:00|1:0|None|a\n"
        "12_0.0|OUT_OF_MEMORY|00:01:00|2026-12-25T10:00:00|0:125||python\n"
        "12_0|CANCELLED by 1234|1-02:03:04|2026-12-25T11:00:00|0:0|None|a|b\n"
        "12_1|FAILED|00:00:09|Unknown|9:0|None|a\n"
        "12_1.batch|OUT_OF_ME+|00:00:09|Unknown|0:125||batch\n"
        "12_[1-2%2]|PENDING|00:00:00|Unknown|0:0|None|a\n"
    )
    assert {job: (row.state, row.step_states) for job, row in found.items()} == {
        "12_0": ("CANCELLED", ()),
        "12_1": ("FAILED", ("OUT_OF_MEMORY",)),
        "12_2": ("PENDING", ()),
    }
    assert (found["12_0"].elapsed_s, found["12_0"].name) == (93784, "a|b")


@pytest.mark.parametrize("code", ["18944", "74:0"])
def test_both_forms_of_squeues_exit_code(code):
    assert parse_queue(f"5|FAILED|0:07|N/A|{code}|NonZeroExitCode|a|/x.sh")["5"].exit_code == "74:0"


@given(st.text(alphabet="0123456789_[]|-,:%.+ \nPENDIG", max_size=60))
def test_no_output_breaks_the_parsers(text):
    assert set(parse_accounts(text)) <= set(parse_queue(text))


@given(observations)
def test_a_job_in_the_queue_is_never_over(seen):
    if seen.queued and seen.queued.state not in queue.ENDED:
        expected = "pending" if seen.queued.state in queue.PENDING else "running"
        assert decide(seen).state == expected


@given(observations)
def test_a_failed_query_is_never_a_failure(seen):
    assert decide(Observation(**vars(seen) | {"queue_problem": "down"})).state == "unknown"
    if seen.accounts_problem and not (seen.queued or seen.final_row or seen.cancelled):
        assert decide(seen).state == "unknown"


@pytest.mark.parametrize("ended", [None, Ended(time=0, elapsed_s=1, status=0)])
@pytest.mark.parametrize(("quiet_s", "state"), [(60, "unknown"), (GRACE_S + 1, "ended")])
def test_a_result_has_time_to_appear_on_a_shared_file_system(ended, quiet_s, state):
    seen = Observation(queued=QueueRow("COMPLETED"), started=STARTED, ended=ended, quiet_s=quiet_s)
    assert decide(seen).state == state


def test_sacct_still_listing_a_cancelled_element_as_pending():
    stale = QueueRow("PENDING")
    assert decide(Observation(accounted=stale, left_its_array=True)).state == "cancelled"
    # With its whole array gone from the queue, it is the controller that has forgotten it.
    assert decide(Observation(accounted=stale)).state == "lost"


@pytest.mark.parametrize(
    ("reason", "stuck"),
    [
        ("Priority", False),
        ("QOSMaxJobsPerUserLimit", False),
        ("JobArrayTaskLimit", False),
        ("QOSMaxWallDurationPerJobLimit", True),
        ("QOSMinGRES", True),
        ("DependencyNeverSatisfied", True),
    ],
)
def test_reasons_that_never_clear(reason, stuck):
    assert decide(Observation(queued=QueueRow("PENDING", reason=reason))).stuck == stuck


@pytest.mark.parametrize(
    ("text", "value"), [("12.5.", 12.5), ("1,234.5", 1234.5), ("12,5", 12.5), ("1e3", 1000)]
)
def test_printed_figures(text, value):
    assert parse_figure(text) == value


@pytest.mark.parametrize("text", ["1,234", "nan", "inf", "0", "-3", ""])
def test_printed_figures_that_are_refused(text):
    with pytest.raises(ValueError, match=r"ambiguous|not a positive number"):
        parse_figure(text)
