"""Limits and discovery on a cluster of mixed nodes, which one machine cannot be."""

import pytest

from hpcbench.slurm.discovery import choose, describe, main_group
from hpcbench.slurm.limits import Limits, limits_from, with_live_billing
from hpcbench.slurm.survey import Survey, parse_survey
from hpcbench.spec.slurm import Slurm

HOUR = 3600
CONFIG = {
    "ClusterName": "Big",
    "AccountingStorageEnforce": "associations,limits,qos",
    "JobSubmitPlugins": "(null)",
    "MaxArraySize": "1001",
}
PARTITIONS = """\
PartitionName=cpu AllowGroups=ALL Default=YES QoS=N/A MaxNodes=UNLIMITED MaxTime=04:00:00 State=UP
PartitionName=gpu AllowGroups=ALL DenyAccounts=class QoS=N/A MaxNodes=16 MaxTime=1-00:00:00 State=UP
PartitionName=gpu_debug AllowGroups=ALL QoS=short MaxNodes=UNLIMITED MaxTime=UNLIMITED State=UP
PartitionName=staff AllowGroups=admins QoS=N/A MaxTime=UNLIMITED State=UP OverSubscribe=EXCLUSIVE
PartitionName=old AllowGroups=ALL QoS=N/A MaxNodes=UNLIMITED MaxTime=UNLIMITED State=DOWN
"""
NODES = """\
cpu|500|128|256000|(null)|c[001-500]|2:64:1
gpu|10|64|512000|gpu:a100:4(S:0,1),tmpfs:no_consume:1T|g[01-10]|2:32:1
gpu|3|96|1024000|gpu:h100:8(S:0-1)|h[1-3]|2:48:2
gpu_debug|50|64|512000|gpu:4|d[01-50]|2:32:1
staff|90|64|512000|gpu:4|s[01-90]|2:16:2
old|99|32|64000|gpu:k80:2,gpu:p100:1|k[01-99]|2:16:1
"""
# Name, Flags, MaxWall; TRES of the group, and per job, node, user and account.
QOS = """\
normal|||||||
short||00:30:00||cpu=128,gres/gpu=8,mem=1.50T,node=2|||
long|PartitionTimeLimit|7-00:00:00|||||
wide|OverPartQOS|||node=12|||
user||||||cpu=2K,gres/gpu=6|node=3
typed|||gres/gpu=40||gres/gpu=2|gres/gpu:h100=1|
"""
ASSOCIATIONS = """\
big|class||normal||02:00:00|||
big|physics||long,normal,wide||12:00:00||node=8|
other|physics||normal||00:01:00|||
"""
ACCOUNTS = """\
big|root||
big|science|root|gres/gpu=24
big|physics|science|gres/gpu=32
other|physics|root|gres/gpu=1
"""


def survey(nodes=NODES, partitions=PARTITIONS, **config):
    text = "".join(f"{key:23} = {value}\n" for key, value in (CONFIG | config).items())
    return parse_survey(text, partitions, nodes, QOS, ASSOCIATIONS, "class\n", ACCOUNTS)


@pytest.mark.parametrize(
    ("asked", "hours", "nodes"),
    [
        ({}, 2, 500),
        ({"partition": "gpu", "account": "physics"}, 12, 8),
        # SLURM takes the first limit that is set, not the tightest: QOS before association.
        ({"partition": "gpu", "account": "physics", "qos": "long"}, 168, 8),
        ({"partition": "gpu_debug", "account": "physics", "qos": "long"}, 0.5, 2),
        ({"partition": "gpu_debug", "account": "physics", "qos": "wide"}, 0.5, 12),
        ({"partition": "gpu_debug,gpu", "account": "physics"}, 12, 8),
        ({"partition": "gpu", "account": "physics", "max_time": "1h", "max_nodes": 99}, 1, 8),
    ],
)
def test_time_and_nodes(asked, hours, nodes):
    limits = limits_from(Slurm(**asked), survey())
    assert (limits.max_time_s, limits.max_nodes) == (hours * HOUR, nodes)


def test_accounting_limits_count_only_where_they_are_enforced():
    limits = limits_from(Slurm(partition="gpu"), survey(AccountingStorageEnforce="none"))
    assert limits == Limits(24 * HOUR, 13, 96, 4, 1024000, 1001)


def test_the_default_partition_says_nothing_where_a_plugin_routes_jobs():
    assert limits_from(Slurm(), survey()).gpus_per_node == 0
    routed = limits_from(Slurm(), survey(JobSubmitPlugins="lua"))
    assert (routed.gpus_per_node, routed.max_time_s) == (4, 168 * HOUR)


def test_where_a_plugin_may_choose_the_qos_only_limits_that_all_share_bind():
    routed = survey(JobSubmitPlugins="lua")
    assert limits_from(Slurm(partition="gpu"), routed).max_gpus is None
    assert limits_from(Slurm(partition="gpu", account="physics"), routed).max_gpus == 24


def test_a_limit_on_cpus_counts_all_those_of_a_whole_node():
    asked = {"partition": "gpu_debug", "account": "physics", "qos": "wide"}
    assert limits_from(Slurm(**asked, options={"exclusive": True}), survey()).max_nodes == 2


def test_array_sizes():
    assert limits_from(Slurm(), survey(MaxArraySize=0)).max_array_size == 0
    capped = survey(SchedulerParameters="bf_continue,max_array_tasks=300")
    assert limits_from(Slurm(), capped).max_array_size == 300


def test_answers_that_cannot_be_read_give_no_limits():
    noise = "sinfo: warning | something\n= |||||\n"
    assert limits_from(Slurm(), parse_survey(*[noise] * 7)) == limits_from(Slurm(), Survey())


def discovered(groups=("users",), nodes=NODES, **given):
    slurm, partition = choose(Slurm(**given), survey(nodes), groups)
    return describe(slurm, survey(nodes), partition, main_group(partition, slurm.gpu_type))


def test_discovery_takes_the_gpu_partition_open_to_the_user_and_its_main_kind_of_gpu():
    assert discovered() == {
        "account": "physics",
        "partition": "gpu",
        "gpu_type": "a100",
        "gpu_name": "a100",
        "gpus_per_node": 4,
        "cpus_per_node": 64,
        "mem_per_node": "500G",
        "max_time": "12:00:00",
        "max_nodes": 8,
    }


def test_discovery_follows_what_is_given():
    found = discovered(gpu_type="h100")
    assert (found["gpus_per_node"], found["max_nodes"]) == (8, 3)
    assert discovered(account="class")["partition"] == "gpu_debug"
    assert discovered(partition="cpu")["gpu_request"] == "none"
    assert discovered(groups=["admins"])["billing"] == {"whole_nodes": True}


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, {"max_gpus": 24, "max_cpus": None}),  # the parent account's is the tighter
        ({"qos": "user"}, {"max_gpus": 6, "max_cpus": 2048, "max_nodes": 3}),
        ({"qos": "typed"}, {"max_gpus": 40, "gpus_per_node": 2}),  # a QOS replaces the accounts'
        ({"qos": "typed", "gpu_type": "h100"}, {"max_gpus": 1}),
        ({"qos": "user", "gpu_request": "none"}, {"max_gpus": None}),
        (
            {"qos": "user", "partition": "staff", "physical_cores": True},
            {"max_cpus": 1024, "cpus_per_node": 32},
        ),
    ],
)
def test_limits_on_a_user_an_account_or_a_group_bind_one_job(asked, expected):
    limits = limits_from(Slurm(**{"partition": "gpu", "account": "physics"} | asked), survey())
    assert {key: getattr(limits, key) for key in expected} == expected


def test_discovery_counts_physical_cores_where_slurm_counts_threads():
    found = discovered(partition="staff")
    assert (found["physical_cores"], found["cpus_per_node"]) == (True, 32)
    assert discovered(partition="staff", physical_cores=False)["cpus_per_node"] == 64
    # These nodes have two threads a core too, but SLURM's CPUs are their cores.
    assert "physical_cores" not in discovered(gpu_type="h100")


@pytest.mark.parametrize(
    "name", ["1g.10gb", "a100_1g.5gb", "nvidia_h100_80gb_hbm3_2g.20gb", "a100-mig", "h100-1g-10gb"]
)
@pytest.mark.parametrize(
    "nodes",
    [
        "gpu|2|64|9999|gpu:a100:4|g[1-2]|2:32:1\ngpu|9|64|9999|gpu:{}:28|m[1-9]|2:32:1",
        "gpu|2|64|9999|gpu:{}:14,gpu:a100:4|g[1-2]|2:32:1",
        "gpu|2|64|9999|gpu:a100:4|g[1-2]|2:32:1\ncpu|9|64|9999|gpu:{}:28|m[1-9]|2:32:1",
    ],
)
def test_discovery_prefers_whole_gpus_to_any_number_of_mig_slices(nodes, name):
    found = discovered(nodes=nodes.format(name))
    assert (found["partition"], found["gpu_name"], found["gpus_per_node"]) == ("gpu", "a100", 4)
    assert ("gpu_type" in found) == ("cpu" not in nodes)


@pytest.mark.parametrize(
    ("setting", "given", "charged"),
    [
        ("OverSubscribe=EXCLUSIVE", {}, 4),
        ("Exclusive=NODE OverSubscribe=NO", {}, 4),
        ("Exclusive=NODE", {"gpus_per_node": 2}, 4),
        ("Exclusive=NODE", {"billing": {"whole_nodes": False}}, 1),
        ("Exclusive=USER", {}, 1),
        ("Exclusive=NO", {"options": {"exclusive": True}, "gpus_per_node": 1}, 4),
        ("Exclusive=NO", {"options": ["--exclusi"]}, 4),
        ("Exclusive=NO", {"options": {"exclusive": "user"}}, 1),
    ],
)
def test_what_one_gpu_is_charged_as(setting, given, charged):
    live = survey(partitions=f"PartitionName=staff Default=YES {setting}")
    assert with_live_billing(Slurm(**given), live).charge(1, 1, hours=1) == charged
