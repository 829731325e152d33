"""`plan`, `submit`, `resubmit` and `tune` plan alike, each from one survey of the cluster."""

import cProfile
from pathlib import Path

import pytest

import hpcbench
from hpcbench.slurm import planning, preflight
from support.campaigns import AS_COMMAND, Bench, closed_queue, wrap

TUNABLE = AS_COMMAND | {"args": ["{micro_batch}"], "output": "nanogpt"}


def test_each_command_surveys_the_cluster_once(cluster, monkeypatch):
    wrap(monkeypatch, "sinfo", f'echo "$*" >> {Path.cwd()}/asked; exec $real "$@"')

    def surveys():
        asked = Path("asked").read_text()
        Path("asked").unlink()
        return asked.count("--exact")

    bench = Bench("print broken", workload=TUNABLE, grid={"gpus": [1, 2]})
    hpcbench.plan(bench.spec)
    assert surveys() == 1
    bench.submit(wait=True)
    assert surveys() == 1
    with closed_queue(cluster):
        assert all(each.retried for each in bench.resubmit("slurm.time=5m", force=True))
        assert surveys() == 1
        hpcbench.tune(bench.spec)
        assert surveys() == 1
        cluster.clear()


@pytest.mark.parametrize("environment", [{}, {"SBATCH_PARTITION": "gpu"}])
def test_submit_makes_each_job_and_checks_each_shape_once(cluster, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    bench = Bench(grid={"gpus": [1, 2], "repeats": 3}, budget={"max_gpu_hours": 100})
    with closed_queue(cluster):
        with cProfile.Profile() as profile:
            bench.submit()
        assert bench.states() == ["pending"] * 6
        cluster.clear()
    calls = {entry.code: entry.callcount for entry in profile.getstats()}
    assert calls[planning._make_job.__code__] == 6
    assert calls[preflight.check_limits.__code__] == 2


def test_what_is_sent_is_what_was_planned_also_after_a_change(cluster):
    grid = {"gpus": [1, 4], "scaling": ["weak", "strong"]}
    bench = Bench(grid=grid, batch={"global": 48})
    change = ["batch.per_device=5", "batch.grad_accum=3"]
    with closed_queue(cluster):
        campaign = bench.submit().campaign
        hpcbench.cancel(bench.folder)
        bench.resubmit(*change, only=["*"])
        cluster.clear()
    for number, flags in ((1, []), (2, change)):
        for planned in hpcbench.plan(hpcbench.load_spec(bench.spec, flags)).jobs:
            sent = campaign.attempt(planned.run.id, number).job()
            assert (sent.run, sent.resources) == (planned.run, planned.resources)


def test_a_search_fits_its_time_to_a_budget_that_counts_idle_gpus(cluster):
    slurm = {"time": "10m", "billing": {"whole_nodes": True}}
    bench = Bench(workload=TUNABLE, slurm=slurm, budget={"max_gpu_hours": 1})
    with closed_queue(cluster):
        status = hpcbench.tune(bench.spec).status
        cluster.clear()
    assert status.campaign.attempts(status.runs[0].run.id)[0].job().resources.time_s == 30 * 60


def test_a_plan_holds_each_finding_that_it_logs(caplog):
    workload = AS_COMMAND | {"args": ["{epochs}"], "loader_workers": 3}
    bench = Bench(workload=workload, slurm={"env": {"HF_TOKEN": "hunter2"}})
    planned = hpcbench.plan(bench.spec)
    assert caplog.messages == [str(finding) for finding in planned.findings]
    found = {each["check"]: each for each in planned.to_json()["findings"]}
    assert {"credential", "shared-cores"} < found.keys() and "{epochs}" in caplog.text
    assert found["shared-cores"]["severity"] == "warning"
    assert "grid.cpus_per_gpu" in found["shared-cores"]["remedy"]
    assert "hunter2" not in str(found)
