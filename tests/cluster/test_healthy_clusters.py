"""`check` tells a network's tiers from its faults. The rates are made up."""

from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.cluster.check import findings
from hpcbench.cluster.check.rank_program import pairings
from hpcbench.cluster.check.records import Link
from hpcbench.cluster.kit.topology import leaf_switch
from hpcbench.spec.slurm import Slurm

pytestmark = pytest.mark.slow
GB = 1e9


def blamed(groups, inside, across, *, slow=lambda a, b, rate: rate, declared=False):
    """The findings for consecutive groups of nodes, of these sizes."""
    group_of = [index for index, size in enumerate(groups) for _ in range(size)]
    links = []
    for a, b in chain(*pairings(len(group_of))):
        crosses = group_of[a] != group_of[b]
        rate = slow(a, b, across if crosses else inside) * GB
        link = {"bytes_per_s": rate, "reverse_bytes_per_s": rate}
        link["crosses_switches"] = crosses if declared else None
        links.append(Link(nodes=(f"n{a}", f"n{b}"), **link))
    return [(each.check, each.nodes) for each in findings.slow_links(links, Slurm())]


@pytest.mark.parametrize(
    ("groups", "inside", "across"),
    [
        ([4, 4], 90, 45),
        ([2, 2], 90, 45),
        ([5, 1, 6], 90, 30),
        ([18, 18], 2500, 190),
        ([3, 1], 2500, 190),
    ],
)
def test_switches_and_nvlink_domains_are_no_faults(groups, inside, across):
    assert blamed(groups, inside, across) == []


@given(st.lists(st.integers(2, 12), min_size=2, max_size=5), st.floats(0.2, 1), st.randoms())
def test_no_tree_of_switches_is_blamed(groups, share, random):
    def noisy(a, b, rate):
        return rate * random.uniform(0.9, 1)

    assert blamed(groups, 90, 90 * share, slow=noisy) == []


@given(st.lists(st.integers(4, 12), min_size=2, max_size=4), st.data(), st.floats(0.05, 0.5))
def test_a_slow_node_under_one_of_several_switches_is_named_alone(groups, data, share):
    bad = data.draw(st.integers(0, sum(groups) - 1))
    found = blamed(groups, 90, 45, slow=lambda a, b, rate: rate * share if bad in (a, b) else rate)
    assert found == [("slow-node", [f"n{bad}"])]


def test_a_node_as_slow_as_the_lower_tier_is_named_inside_its_group():
    found = blamed([6, 6], 90, 45, slow=lambda a, b, rate: 45 if 2 in (a, b) else rate)
    assert found == [("slow-node", ["n2"])]


def test_slow_neighbours_are_not_taken_for_a_switch():
    found = blamed([10], 90, 90, slow=lambda a, b, rate: 40 if {3, 4} & {a, b} else rate)
    assert found == [("slow-node", ["n3"]), ("slow-node", ["n4"])]


def test_a_slow_node_in_an_nvlink_domain_is_named():
    found = blamed([18, 18], 2500, 190, slow=lambda a, b, rate: 1200 if 7 in (a, b) else rate)
    assert found == [("slow-node", ["n7"])]


def test_a_failing_uplink_is_no_tier():
    assert {check for check, _ in blamed([4, 4], 90, 2)} == {"slow-link"}


def test_slurms_topology_tells_a_lone_node_from_a_slow_one(monkeypatch):
    assert blamed([7, 1], 90, 45) == [("slow-node", ["n7"])]
    assert blamed([7, 1], 90, 45, declared=True) == []
    assert blamed([7, 1], 90, 9, declared=True) == [("slow-node", ["n7"])]
    for address, pattern, switch in [
        ("top.s1.n1", "switch.switch.node", "top.s1"),
        ("n1", "node", None),
    ]:
        monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", address)
        monkeypatch.setenv("SLURM_TOPOLOGY_ADDR_PATTERN", pattern)
        assert leaf_switch() == switch


@given(st.integers(2, 200))
def test_every_node_meets_its_neighbours_in_a_few_rounds(count):
    rounds = pairings(count)
    assert len(rounds) <= 7
    assert all(len(set(chain(*pairs))) == 2 * len(pairs) for pairs in rounds)
    assert {(node, node + 1) for node in range(count - 1)} <= set(chain(*rounds))
