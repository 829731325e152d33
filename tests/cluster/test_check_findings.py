"""What `check` concludes from given measurements. GPUs' figures here are made up."""

import shlex
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.campaign.check import _shape
from hpcbench.cluster.check import findings
from hpcbench.cluster.check.connections import plan_connections
from hpcbench.cluster.check.records import Connections, Link, NodeAddresses, RankFacts
from hpcbench.cluster.kit.interfaces import ranks_address
from hpcbench.errors import InputError
from hpcbench.slurm.limits import Limits
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.spec.slurm import Slurm
from hpcbench.store.network import Network
from support.specs import load


def links_of(count, rate_of):
    from hpcbench.cluster.check.rank_program import pairings

    links = []
    for pair in chain(*pairings(count)):
        (slow, a, b), (fast, *_) = sorted((rate_of(a, b), a, b) for a, b in (pair, pair[::-1]))
        links.append(Link(nodes=(f"n{a}", f"n{b}"), bytes_per_s=slow, reverse_bytes_per_s=fast))
    return links


@pytest.mark.slow
@given(st.integers(3, 70), st.data(), st.sampled_from(["sends", "receives", "both"]), st.randoms())
def test_pairing_names_the_one_slow_node_of_any_number(count, data, way, random):
    bad = data.draw(st.integers(0, count - 1))

    def rate_of(a, b, bad=bad):
        slow = bad in {"sends": [a], "receives": [b], "both": [a, b]}[way]
        return (0.5 if slow else 1) * random.uniform(0.9, 1)

    found = findings.slow_links(links_of(count, rate_of), Slurm())
    assert [(each.check, each.nodes) for each in found] == [("slow-node", [f"n{bad}"])]
    assert not list(findings.slow_links(links_of(count, lambda a, b: rate_of(a, b, None)), Slurm()))


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 6])
def test_one_slow_link_is_named_by_both_ends(count):
    links = links_of(count, lambda a, b: 1 if (a, b) == (count - 1, 0) else 4)
    (found,) = findings.slow_links(links, Slurm(options={"exclude": "old[1-3]"}))
    assert (found.check, found.nodes) == ("slow-link", [f"n{count - 1}", "n0"])
    assert shlex.split(found.remedy) == ["--set", f"slurm.options.exclude=old[1-3],n{count - 1}"]


def connections(count, fails, **found):
    nodes = {
        f"n{n}": NodeAddresses(
            interfaces={"eth0": f"10.0.0.{n}", "ib0": f"10.1.0.{n}"},
            ranks_interface="eth0",
            ranks_address=f"10.0.0.{n}",
        )
        for n in range(1, count + 1)
    }
    tried = [
        each.model_copy(update={"error": "no route to host" if fails(each) else ""})
        for each in plan_connections(nodes, "10.0.0.1")
    ]
    return Connections(nodes=nodes, tried=tried, **found)


def on_eth0(connection):
    return connection.address.startswith("10.0.") and connection.node != connection.peer


@given(st.integers(3, 20), st.data())
def test_a_node_that_is_cut_off_is_the_one_named(count, data):
    bad = f"n{data.draw(st.integers(1, count))}"
    tried = connections(count, lambda c: on_eth0(c) and bad in (c.node, c.peer))
    (found,) = findings.unreachable(tried, Slurm())
    assert (found.nodes, found.remedy) == ([bad], f"--set slurm.options.exclude={bad}")
    assert "at 10.0.0.1 for the rendezvous: no route to host" in found.message


def test_a_network_that_no_node_can_use_blames_the_setting():
    (found,) = findings.unreachable(connections(4, on_eth0, suffixes={"ib0": "-ib"}), Slurm())
    assert found.remedy.startswith(
        "--set slurm.hostname_suffix=-ib --set slurm.env.GLOO_SOCKET_IFNAME=ib0"
    )
    assert not list(findings.unreachable(connections(4, lambda c: c.route == "ib0"), Slurm()))


def test_a_faster_network_that_fails_on_one_node_is_not_simply_recommended():
    def fails(each):
        return each.route == "ib0" and "n3" in (each.node, each.peer)

    network = Network(transport="Socket", interface="eth0", problem="slow", remedy="use ib0")
    broken, slow = findings.slow_network(ranks_and_job()[0], connections(4, fails), network, [])
    assert (broken.check, broken.nodes, slow.check) == ("unreachable", ["n3"], "slow-network")
    assert "on ib0: no route to host" in broken.message


@pytest.mark.slow
def test_remedies_that_exclude_nodes_do_not_undo_each_other():
    job, ranks = ranks_and_job(flops_per_s=1e12)
    links = links_of(8, lambda a, b: 1 if 5 in (a, b) else 4)
    found = [*findings.slow_links(links, job.slurm), *findings.slow_devices(job, ranks)]
    remedies = [each.remedy for each in findings.combined(found, job.slurm)]
    assert remedies == ["--set slurm.options.exclude=n1,n5"] * 2


@pytest.mark.parametrize(
    ("limits", "shape"),
    [
        ({}, (2, 4, 16)),
        ({"cpus_per_node": 32}, (2, 4, 8)),  # the grid's 16 suit only its runs on part of a node
        ({"gpus_per_node": 2}, (2, 2, 16)),
        ({"max_gpus": 6}, (1, 4, 16)),
        ({"max_gpus": 2}, (1, 2, 16)),
        ({"max_cpus": 24}, (2, 4, 3)),
        ({"max_nodes": 1}, (1, 4, 16)),
    ],
)
def test_the_checks_job_fits_the_users_limits(limits, shape):
    spec = Spec.model_validate({"grid": {"gpus": 1, "cpus_per_gpu": [2, 16]}})
    assert _shape(spec, Limits(**limits), None) == shape
    if shape[0] == 1:
        with pytest.raises(InputError, match="--nodes: 2 is over the 1"):
            _shape(spec, Limits(**limits), 2)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, "ib0"), ("hsn", "hsn0"), ("^docker,eth,lo", "hsn0"), ("=hsn,eth0", "eth0"), ("x", "")],
)
def test_the_interface_that_nccl_would_take_by_its_documented_rules(value, expected):
    addresses = dict.fromkeys(["docker0", "eth0", "hsn0", "ib0"], "10.0.0.1")
    assert ranks_address("cuda", addresses, {"NCCL_SOCKET_IFNAME": value or ""})[0] == expected


def ranks_and_job(slurm=None, **odd):
    """Four healthy GPU ranks on two nodes, but for what is `odd` about the second node's."""
    spec = Spec.model_validate(
        {"grid": {"gpus": 4, "cpus_per_gpu": 2}, "slurm": {"gpus_per_node": 2} | (slurm or {})}
    )
    usual = {
        "python": "/opt/bin/python", "python_version": "3.12.1", "torch": "2.9.0",
        "device": "A100", "cpus": [0, 1, 2, 3], "cores": [0, 1, 2, 3], "node_cores": 32,
        "cpus_near_gpu": list(range(16)), "flops_per_s": 250e12,
    }  # fmt: skip
    ranks = [
        RankFacts(rank=n, node=f"n{n // 2}", **usual | (odd if n > 1 else {})) for n in range(4)
    ]
    return make_jobs(spec, expand(spec), "cuda")[0], ranks


def about_ranks(job, ranks):
    return [
        *findings.slow_devices(job, ranks),
        *findings.binding(job, ranks),
        *findings.environment(job, ranks),
    ]


@pytest.mark.parametrize(
    ("odd", "check", "remedy"),
    [
        ({"flops_per_s": 150e12}, "slow-node", "exclude=n1"),
        ({"cpus": [0], "cores": [0]}, "binding", "--cpu-bind=none"),
        ({"cpus_near_gpu": [16, 17]}, "binding", "bind=gpu"),
        ({"device": "V100", "flops_per_s": 90e12}, "mixed-devices", "exclude=n1"),
        ({"torch": "2.1.0"}, "environment", "exclude=n1"),
        ({"import_error": "No module named pydantic"}, "environment", "/opt/bin/python -m pip"),
    ],
)
def test_each_fault_of_a_rank_has_a_remedy_that_the_spec_takes(tmp_path, odd, check, remedy):
    (found,) = about_ranks(*ranks_and_job(**odd))
    assert (found.check, found.nodes) == (check, ["n1"])
    assert remedy in found.remedy
    if found.remedy.startswith("--set"):
        assert load(tmp_path, "name: a", *shlex.split(found.remedy)[1::2]).slurm != Slurm()


def test_healthy_ranks():
    assert about_ranks(*ranks_and_job(flops_per_s=235e12)) == []
    assert findings.spans([9, 0, 1, 2, 64, 65]) == "0-2,9,64-65"
