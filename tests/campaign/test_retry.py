import math

from hypothesis import given
from hypothesis import strategies as st

from hpcbench.campaign.tracking.retry import remedy, smaller_batch
from hpcbench.slurm.limits import Limits
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.store.verdict import Verdict


def job(**sections):
    spec = Spec.model_validate({"grid": {"gpus": 2}} | sections)
    return make_jobs(spec, expand(spec), "cuda")[0]


def failed(cause, **facts):
    return Verdict(state="failed", cause=cause, **facts)


@given(st.integers(1, 600), st.integers(1, 1500), st.floats(-1, 50))
def test_more_time_stays_within_the_limit_and_the_budget(minutes, most, gpu_hours):
    limits = Limits(max_time_s=60 * most)
    way = remedy(job(slurm={"time": minutes}), failed("time-limit"), limits, gpu_hours)
    if way.resources:
        assert 60 * minutes < way.resources.time_s <= 60 * min(2 * minutes, most)
        assert way.resources.gpu_hours <= gpu_hours + 1e-6
    else:
        assert min(most, gpu_hours * 30) < 1.1 * minutes + 1


@given(st.integers(1, 10**6), st.integers(1, 10**6))
def test_more_memory_stays_within_the_node(had, most):
    way = remedy(job(), failed("host-oom", memory_mb=had), Limits(mem_per_node_mb=most), math.inf)
    if way.resources:
        assert had < way.resources.memory_mb <= min(2 * had, most)
    else:
        assert most < 1.1 * had


def test_memory_that_cannot_be_asked_for():
    site = job(slurm={"memory_request": "none"})
    assert remedy(site, failed("host-oom", memory_mb=9), Limits(), math.inf).resources is None


def test_faulty_nodes_add_up():
    first = remedy(job(), failed("hardware", nodes=("n7",)), Limits(), math.inf).resources
    again = job().model_copy(update={"resources": first})
    second = remedy(again, failed("node-failure", nodes=("n3",)), Limits(), math.inf).resources
    assert second.exclude == ("n3", "n7")


@given(st.integers(2, 512), st.integers(1, 8))
def test_the_smaller_batch_keeps_the_global_one(per_device, grad_accum):
    advice = smaller_batch(job(batch={"per_device": per_device, "grad_accum": grad_accum}))
    smaller, more = (int(word.partition("=")[2]) for word in advice.split() if "=" in word)
    assert smaller < per_device
    assert smaller * more == per_device * grad_accum
