"""Discovery, limits and the checks before spending, against real daemons."""

import json
import socket
import venv
from contextlib import contextmanager
from pathlib import Path

import pytest

from hpcbench import InputError, cancel, load_spec, plan, status, submit
from hpcbench.campaign.init import init
from hpcbench.errors import SettingError
from hpcbench.slurm.limits import Limits, find_limits
from hpcbench.slurm.preflight import check_environment, waits_for_ever
from hpcbench.spec import Spec
from hpcbench.spec.slurm import Slurm
from support.cluster import Cluster, wait_for
from support.commands import hpcbench, write_spec

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

IN_MEMORY = Path("/dev/shm/hpcbench-never-made")
TRUE = {"command": "true", "device": "cpu"}


@pytest.fixture(scope="module")
def site():
    """A cluster whose GPUs take the user's second account and a QOS that is not the default."""
    partitions = {
        "debug": "Default=YES MaxTime=00:05:00",
        "boost": "MaxTime=1-00:00:00 AllowAccounts=vision AllowQos=prod",
    }
    shape = {"gpus": 3, "cpus": 12, "gpu_type": "a100", "settings": {"MaxArraySize": 50}}
    with Cluster(
        partitions=partitions, accounts=("class", "vision"), qos=["prod"], **shape
    ) as site:
        site.run("sacctmgr", "-i", "modify", "qos", "prod", "set", "MaxWall=06:00:00")
        yield site


@contextmanager
def elsewhere(site):
    """Give one node another host name, so that it no longer seems to be this machine."""
    update = ("scontrol", "update", "NodeName=n2", "NodeAddr=127.0.0.1")
    site.run(*update, "NodeHostname=compute")
    try:
        yield
    finally:
        site.run(*update, f"NodeHostname={socket.gethostname().partition('.')[0]}")


def test_init_fits_the_spec_to_the_cluster(site, tmp_path):
    said = " ".join(hpcbench("init", "--set", "workload.device=cpu", cwd=tmp_path).stdout.split())
    assert "partition boost, whose nodes have 3 GPUs and 12 CPUs" in said
    spec = load_spec(tmp_path / "bench.yaml")
    assert spec.slurm.model_dump(mode="json", exclude_defaults=True) == {
        "account": "vision",
        "partition": "boost",
        "qos": "prod",
        "time": "00:10:00",
        "mem_per_gpu": "8G",
        "gpus_per_node": 3,
        "cpus_per_node": 12,
        "mem_per_node": "32000M",
        "gpu_name": "a100",
        "max_time": "06:00:00",
        "max_nodes": 2,
    }
    assert (spec.grid.gpus, spec.grid.cpus_per_gpu) == ((1, 2, 3, 6), (2, 4))

    shown = hpcbench("plan", "bench.yaml", "--json", cwd=tmp_path)
    assert not shown.stderr
    for array in json.loads(shown.stdout)["arrays"]:
        (tmp_path / "job.sh").write_text(array["script"])
        site.run("sbatch", "--test-only", tmp_path / "job.sh")


def test_init_keeps_to_a_partition_that_is_given(site, tmp_path):
    slurm = load_spec(init(tmp_path / "a.yaml", overrides=["slurm.partition=debug"])).slurm
    assert (slurm.account, slurm.qos, slurm.time.total_seconds()) == ("class", None, 300)


def test_limits(site):
    asked = Slurm(partition="boost", account="vision", qos="prod")
    assert find_limits(asked) == Limits(6 * 3600, 2, 12, 3, 32000, 50)
    assert find_limits(Slurm()).max_time_s == 300


@pytest.mark.parametrize("command", ["plan", "submit"])
def test_a_time_that_would_wait_for_ever_is_refused(site, tmp_path, command):
    spec = write_spec(tmp_path, workload=TRUE, slurm={"time": "6m"})
    said = hpcbench(command, spec, cwd=tmp_path, status=2).stderr
    assert "slurm.time: 00:06:00 is over the limit of 00:05:00" in said
    assert not site.queue()
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("key", "values", "folder"),
    [
        ("--out", {}, IN_MEMORY),
        ("cache", {"cache": str(IN_MEMORY)}, None),
        ("workload.script", {"workload": {"script": f"{IN_MEMORY}/train.py"}}, None),
        ("slurm.python", {"slurm": {"python": f"{IN_MEMORY}/bin/python"}}, None),
    ],
)
def test_node_local_storage_is_refused_if_a_node_is_another_machine(
    site, tmp_path, cache, key, values, folder
):
    def check(*shared):
        slurm = values.get("slurm", {}) | {"shared_paths": [str(path) for path in shared]}
        spec = Spec.model_validate(values | {"slurm": slurm})
        return check_environment(spec, folder or tmp_path, device="cpu")

    assert check() == []
    with elsewhere(site):
        with pytest.raises(SettingError, match=f"^{key}: .* this node's own storage"):
            check(tmp_path, cache)
        assert check("/") == []


def test_a_python_on_a_local_disk_is_judged_if_the_nodes_are_this_machine(site, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    spec = Spec(slurm={"python": str(tmp_path / "env/bin/python")})
    with pytest.raises(SettingError, match="has no torch"):
        check_environment(spec, tmp_path, device="cpu")


@pytest.mark.parametrize("container", [None, {"image": "ubuntu:24.04", "runtime": "pyxis"}])
def test_a_python_environment_on_node_local_storage(site, tmp_path, cache, monkeypatch, container):
    monkeypatch.setattr("sys.prefix", str(IN_MEMORY))
    spec = Spec(slurm={"shared_paths": [str(tmp_path), str(cache)], "container": container})
    with elsewhere(site), pytest.raises(SettingError, match="hpcbench's Python environment"):
        check_environment(spec, tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("record", "limit", "key"),
    [
        ("qos normal", "MaxTRESPerUser=gres/gpu={}", "grid.gpus"),
        ("qos normal", "MaxTRESPerAccount=cpu={}", "grid.cpus_per_gpu"),
        ("account class", "GrpTRES=gres/gpu={}", "grid.gpus"),
    ],
)
def test_a_job_over_a_users_limit_is_refused_and_init_keeps_under_it(
    site, tmp_path, record, limit, key
):
    def modify(amount):
        site.run("sacctmgr", "-i", "modify", *record.split(), "set", limit.format(amount))

    grid, slurm = {"gpus": [3, 6], "cpus_per_gpu": 1}, {"gpus_per_node": 3, "time": "1m"}
    spec = write_spec(tmp_path, workload=TRUE, grid=grid, slurm=slurm)
    six, three = (array.resources for array in reversed(plan(spec).arrays))
    modify(4)
    try:
        # A job that was queued before the limit was set.
        assert waits_for_ever(load_spec(spec).slurm, six, "QOSMaxGRESPerUser")
        assert not waits_for_ever(load_spec(spec).slurm, three, "QOSMaxGRESPerUser")
        with pytest.raises(InputError, match=f"{key}: a job of 6 .* allows 4"):
            plan(spec)
        overrides = {"slurm.partition": "debug", "workload.device": "cpu"}
        fitted = plan(init(tmp_path / "a.yaml", overrides=overrides))
        assert max(run.gpus for run in fitted.runs) == (3 if key == "grid.gpus" else 2)
    finally:
        modify(-1)


def test_a_partition_of_whole_nodes_is_billed_and_budgeted_as_such(site, tmp_path):
    slurm = {"gpus_per_node": 3, "time": "4m"}
    spec = write_spec(tmp_path, workload=TRUE, slurm=slurm, budget={"max_gpu_hours": 0.1})
    assert plan(spec).to_json()["billing"]["max"] == pytest.approx(4 / 60)
    site.run("scontrol", "update", "PartitionName=debug", "OverSubscribe=EXCLUSIVE")
    try:
        with pytest.raises(InputError, match=r"0\.2 hours .* idle GPUs of whole nodes"):
            plan(spec)
        planned = plan(load_spec(spec, ["budget.max_gpu_hours=1"]))
        assert planned.to_json()["billing"]["max"] == pytest.approx(12 / 60)
    finally:
        site.run("scontrol", "update", "PartitionName=debug", "OverSubscribe=NO")


def test_an_options_value_reaches_slurm_as_it_is_written(site, tmp_path):
    comment = r"""C:\new \\ it's "#1" $HOME""" + "\\"
    slurm = {"time": "1m", "options": {"comment": comment}}
    (script,) = plan(write_spec(tmp_path, workload=TRUE, slurm=slurm)).scripts()
    (tmp_path / "job.sh").write_text(script)
    job = site.run("sbatch", "--parsable", tmp_path / "job.sh")
    assert site.run("squeue", "-h", "-j", job, "-o", "%k") == comment
    site.clear()


def test_jobs_go_to_the_cluster_that_is_named_and_are_followed_there(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Cluster(nodes=1, gpus=5, name="other", beside=site) as other:
        monkeypatch.setenv("SLURM_CONF", str(site.conf))
        monkeypatch.setenv("SLURM_CLUSTERS", "other")
        slurm = load_spec(init("found.yaml")).slurm
        assert (slurm.cluster, slurm.gpus_per_node) == ("other", 5)
        spec = write_spec(tmp_path, workload=TRUE, slurm={"time": "1m"})
        assert submit(spec, "now", wait=True).done
        submit(load_spec(spec, ["slurm.options.begin=now+1hour"]), "later")

        monkeypatch.delenv("SLURM_CLUSTERS")
        assert (len(other.queue()), site.queue()) == (1, [])
        assert status("later").counts == {"pending": 1}
        cancel("later")
        wait_for(lambda: not other.queue(), "the job's end")
        with pytest.raises(InputError, match=r"slurm\.cluster: absent does not answer"):
            plan(load_spec(spec, ["slurm.cluster=absent"]))
        monkeypatch.setenv("SLURM_CLUSTERS", "test,other")
        with pytest.raises(InputError, match="runs on one cluster"):
            plan(spec)
        monkeypatch.undo()


def test_with_the_daemons_down_less_is_known_and_nothing_is_refused(site):
    asked = Slurm(partition="boost", account="vision", qos="prod", max_nodes=9)
    with site.down("slurmdbd"):
        wait_for(lambda: find_limits(asked).max_time_s == 24 * 3600, "the partition's own limit")
    with site.down("slurmctld"):
        assert find_limits(asked) == Limits(max_nodes=9, gpus_per_node=4)
        warnings = check_environment(Spec(), IN_MEMORY, device="cpu")
    assert "the campaign folder" in str(warnings[0])
