import os
import subprocess

import pytest

from hpcbench import load_spec, plan
from hpcbench.campaign.init import init
from hpcbench.slurm.batch_script import parameters
from hpcbench.slurm.planning import make_arrays, make_jobs
from hpcbench.spec.document import read_document
from hpcbench.spec.grid import expand
from hpcbench.spec.loading import shipped_sites
from support.cluster import Cluster, Shape
from support.specs import load, refusal

# Each machine as its centre describes it, and what an hour on one of its GPUs is charged.
MACHINES = {
    "leonardo": ({"gpus": 4, "cpus": 32}, "boost_usr_prod", 8),
    "lumi": ({"gpus": 8, "cpus": 56}, "standard-g", 4),
    "juwels-booster": (
        {"gpus": 4, "cpus": "96 Sockets=2 CoresPerSocket=24 ThreadsPerCore=2"},
        "booster",
        48,
    ),
    "perlmutter": (
        {"gpus": 4, "cpus": "128 CoresPerSocket=64 ThreadsPerCore=2", "features": "gpu,hbm40g"},
        "gpu",
        1,
    ),
    "jean-zay": (
        {
            "gpus": 4,
            "cpus": "80 Sockets=2 CoresPerSocket=20 ThreadsPerCore=2",
            "features": "v100-32g",
        },
        "gpu_p13",
        1,
    ),
}


def test_every_site_is_tested_and_names_its_sources():
    assert set(shipped_sites()) == {"generic", *MACHINES}
    for name in MACHINES:
        path = shipped_sites()[name]
        assert read_document(path).values["sources"]
        assert "has not been run there" in path.read_text()


@pytest.fixture(scope="module")
def all_sites():
    """One cluster, with a partition of two nodes for each site."""
    shapes, partitions = {}, {}
    for shape, partition, _ in MACHINES.values():
        nodes = [f"n{len(shapes) + number}" for number in (1, 2)]
        shapes |= dict.fromkeys(nodes, Shape(**shape, memory_mb=500_000))
        partitions[partition] = f"Nodes={','.join(nodes)}"
    with Cluster(nodes=len(shapes), shapes=shapes, partitions=partitions, accounting=False) as one:
        yield one


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.parametrize("site", MACHINES)
def test_sbatch_takes_a_sites_scripts_on_a_cluster_of_its_shape(all_sites, tmp_path, site):
    all_sites.run("scontrol", "update", f"PartitionName={MACHINES[site][1]}", "Default=YES")
    facts = load(tmp_path, f"slurm: {{site: {site}}}").slurm
    share = facts.cpus_per_node // facts.gpus_per_node
    settings = {"slurm.account": "a", "workload.device": "cpu", "grid.cpus_per_gpu": share}
    scripts = plan(init(tmp_path / "site.yaml", site=site, overrides=settings)).scripts()
    assert "--nodes=2" in scripts[-1]
    for script in scripts:
        (tmp_path / "job.sh").write_text(script)
        all_sites.run("sbatch", "--test-only", tmp_path / "job.sh")
        all_sites.run("bash", "-n", tmp_path / "job.sh")


@pytest.mark.parametrize("site", MACHINES)
def test_what_one_gpu_costs_for_an_hour(tmp_path, site):
    spec = load(tmp_path, f"slurm: {{site: {site}, time: 1h}}")
    (array,) = make_arrays(make_jobs(spec, expand(spec), "cuda"))
    assert array.billed == MACHINES[site][2]


@pytest.mark.parametrize(("site", "cores", "charged"), [("leonardo", 16, 16), ("jean-zay", 20, 2)])
def test_cores_beyond_a_gpus_share_are_charged(tmp_path, site, cores, charged):
    assert load(tmp_path, f"slurm: {{site: {site}}}").slurm.charge(1, cores, hours=1) == charged


@pytest.mark.parametrize("site", MACHINES)
def test_every_site_counts_physical_cores(tmp_path, site):
    assert load(tmp_path, f"slurm: {{site: {site}}}").slurm.counts_cores


def test_the_spec_wins_over_its_site_key_by_key(tmp_path):
    text = """
    slurm:
      site: JUWELS_Booster
      partition:
      env: {NCCL_SOCKET_IFNAME: ib1, GLOO_SOCKET_IFNAME: null, OURS: 1}
      options: [--exclusive]
      billing: {whole_nodes: false}
    """
    slurm = load(tmp_path, text, "slurm.hostname_suffix=null").slurm
    assert (slurm.partition, slurm.hostname_suffix) == ("booster", "")
    assert slurm.env == {"NCCL_SOCKET_IFNAME": "ib1", "OURS": "1"}
    assert slurm.options == {"hint": "nomultithread", "exclusive": True}
    assert (slurm.billing.per_gpu_hour, slurm.billing.whole_nodes) == (12, False)


def test_a_sites_limits_hold_for_its_own_queue_only(tmp_path):
    text = "slurm: {site: leonardo, partition: boost_usr_prod}"
    assert load(tmp_path, text).slurm.max_nodes == 64
    assert load(tmp_path, text, "slurm.qos=boost_qos_bprod").slurm.max_nodes is None
    assert load(tmp_path, text, "slurm.qos=big", "slurm.max_nodes=256").slurm.max_nodes == 256


def test_a_site_says_how_to_run_an_image_without_asking_for_one(tmp_path):
    assert load(tmp_path, "slurm: {site: lumi}").slurm.container is None
    slurm = load(tmp_path, "slurm: {site: lumi, container: {image: a.sif}}").slurm
    assert slurm.container.runtime == "singularity"


def test_your_own_site_file(tmp_path):
    (tmp_path / "sites").mkdir()
    site = tmp_path / "sites" / "ours.yaml"
    site.write_text("description: Ours\ngpus_per_node: 8\npython: venv/bin/python\n")
    spec = tmp_path / "a.yaml"
    spec.write_text("slurm: {site: sites/ours.yaml}")
    slurm = load_spec(spec).slurm
    assert (slurm.gpus_per_node, slurm.python) == (8, f"{tmp_path}/sites/venv/bin/python")

    site.write_text("description: Ours\ngpu_per_node: 8\n")
    assert refusal(tmp_path, spec.read_text()) == (
        "sites/ours.yaml:2: slurm.gpu_per_node: unknown key; did you mean gpus_per_node?"
    )


def test_lumi_keeps_miopens_caches_on_the_node_unless_they_are_set(tmp_path):
    text = "slurm: {site: lumi, setup: [':'], env: {MIOPEN_USER_DB_PATH: /mine}}"
    spec = load(tmp_path, text)
    (array,) = make_arrays(make_jobs(spec, expand(spec), "cuda"))
    exports = [line for line in parameters(array, "a")["setup"] if line.startswith("export MIOPEN")]
    script = "\n".join([*exports, "echo $MIOPEN_USER_DB_PATH $MIOPEN_CUSTOM_CACHE_DIR"])
    printed = subprocess.check_output(["bash", "-c", script], env={"SLURM_JOB_ID": "7"}, text=True)
    assert printed.split() == ["/mine", f"/tmp/hpcbench-cache-{os.getuid()}-7"]
