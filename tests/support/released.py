"""Comparing what a release printed as JSON with what is printed today."""

import re

import pytest

CORRECTED: dict[str, str] = {
    r"/series/\d+/points/\d+/bottleneck": "it is the largest cause of the lost efficiency",
    r"/series/\d+/settings/slurm\.setup": "set-up lines may hold a credential, and are not shown",
    r"/excluded/\d+/reason": "it quoted a log's line, which may hold a credential",
    r"/series/\d+/forecast/\d+/(low|high)": "the band was too narrow: it now allows for a cliff",
    r"/series/\d+/budget/\d+/request_range/\d+": "a forecast size's range follows its band",
    r"/series/\d+/budget/\d+/node_hours": "a part of a shared node counted as a whole one",
}
"""The released results that were wrong: a pattern of their paths, and why they changed."""

_PROSE = r".*/(caveats/\d+|message)"
"""Sentences may be reworded. A warning's `check` is what stays."""


def leaves(value, path=""):
    """Each plain value by its path, such as `/series/0/points/1/throughput`."""
    if not isinstance(value, dict | list):
        return {path: value}
    found = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        found |= leaves(item, f"{path}/{key}")
    return found


def differences(released, today):
    """The released values that are gone or different, by path. Keys may be added."""
    now = leaves(today)
    found = {}
    for path, value in leaves(released).items():
        if any(re.fullmatch(pattern, path) for pattern in (_PROSE, *CORRECTED)):
            continue
        if now.get(path, "missing") != pytest.approx(value):
            found[path] = (value, now.get(path, "missing"))
    return found


def take_out_failures(row):
    """From a row of today's budget, the work lost to failures, which releases did not count."""
    useful = row["wall_hours"] + row["startup_hours"]
    for key in ("node_hours", "core_hours", "request"):
        row[key] *= useful / (useful + row["lost_hours"])
