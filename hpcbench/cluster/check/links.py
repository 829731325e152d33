"""The rate to expect of each link, on a network whose parts need not be equally fast.

Nodes under one switch, or in one NVLink domain, reach each other faster than they reach the rest.
A slow node is slow to every partner, while a lower tier lies between groups of sound nodes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median_high

from hpcbench.cluster.check.records import Link

SLOW = 0.6
"""A link that has fallen back to half of its lanes is under this share of the others."""
_NVLINK_BYTES_PER_S = 850e9
"""More than eight adapters of 800 Gbit/s carry, so only NVLink between nodes is as fast."""
_SAME_TIER = 0.75
"""Nodes are in one group if their link has this share of the usual rate."""
_THINNEST_TIER = 1 / 8
"""A network is not built with less than this share of the rate between its switches."""
_USUAL_TIER = 1 / 3
"""What to expect between switches, where no two groups of nodes show it."""

Group = frozenset[str]


def by_fabric(links: Sequence[Link]) -> list[list[Link]]:
    """The links over NVLink, and those over the network. Each kind is compared only with itself."""
    kinds = defaultdict(list)
    for link in links:
        kinds[link.reverse_bytes_per_s > _NVLINK_BYTES_PER_S].append(link)
    return list(kinds.values())


def usual_rate(links: Sequence[Link]) -> float:
    """The upper quartile: in a small job one bad node is in most links, the median among them."""
    rates = sorted(each.reverse_bytes_per_s for each in links)
    return rates[-1 - len(rates) // 4]


def expected_rates(links: Sequence[Link]) -> list[float]:
    """For each link of one fabric, the rate that it would have if it and its nodes were sound."""
    usual = usual_rate(links)
    groups = _groups(links, _SAME_TIER * usual)
    borders = defaultdict(list)
    for link in links:
        ends = frozenset(groups[node] for node in link.nodes)
        if len(ends) == 2 and all(len(group) > 1 for group in ends):
            borders[ends].append(link.reverse_bytes_per_s)
    tiers = {ends: median_high(rates) for ends, rates in borders.items()}
    lowest = min(tiers.values(), default=None)
    apart = {}
    for node, group in groups.items():
        if len(group) == 1:
            own = [link for link in links if node in link.nodes]
            apart[node] = _rate_of_lone_node(node, own, groups, lowest, usual)

    expected = []
    for link in links:
        if lone := [apart[node] for node in link.nodes if node in apart]:
            expected.append(max(lone))
        else:
            tier = tiers.get(frozenset(groups[node] for node in link.nodes), usual)
            expected.append(tier if tier >= _THINNEST_TIER * usual else usual)
    return expected


def _groups(links: Sequence[Link], least_rate: float) -> dict[str, Group]:
    """For each node, those that a chain of links with this rate joins it to."""
    groups = {node: frozenset([node]) for link in links for node in link.nodes}
    for link in links:
        first, second = (groups[node] for node in link.nodes)
        if link.bytes_per_s >= least_rate and first is not second:
            groups |= dict.fromkeys(first | second, first | second)
    return groups


def _rate_of_lone_node(
    node: str, own: Sequence[Link], groups: dict[str, Group], tier: float | None, usual: float
) -> float:
    """A node with no fast link is either slow, or the job's only one under its switch."""
    crossings = {link.crosses_switches for link in own}
    if crossings == {True}:
        tier = tier or _USUAL_TIER * usual
    # Partners are neighbours in SLURM's order, so three from one group surround the node.
    partners = Counter(groups[each] for link in own for each in link.nodes if each != node)
    is_inside_a_group = False in crossings or (crossings != {True} and max(partners.values()) > 2)
    if tier is None or tier < _THINNEST_TIER * usual or is_inside_a_group:
        return usual
    return usual if any(link.bytes_per_s < SLOW * tier for link in own) else tier
