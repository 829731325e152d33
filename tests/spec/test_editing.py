"""A spec's text takes new values, and keeps the rest as it was written."""

import random
from copy import deepcopy

import pytest

from hpcbench.spec.document import parse_document
from hpcbench.spec.editing import as_yaml, with_values
from hpcbench.spec.validation import assign

TEXT = """\
# top
workload:
  command: [train, {micro_batch}, 007]   # words
  vars: {}
batch: {per_device: 8, grad_accum: 1}    # flow
slurm:
  constraint: null  # not the site's
  setup:
    - |
      module load a
      module load b
# about the grid
grid:
    gpus: 1,2,4
    cpus_per_gpu:
    - 2
    - 4
# end
"""
COMMENTS = ["# top", "# words", "# flow", "# not the site's", "# about the grid", "# end"]


def values_of(text):
    return parse_document(text, "text").values


def test_only_the_changed_entries_differ():
    values = values_of(TEXT)
    assign(values, "batch.per_device", 16)
    assign(values, "slurm.env.A", "x: y")
    expected = TEXT.replace("per_device: 8", "per_device: 16")
    expected = expected.replace("load b\n", 'load b\n  env: {A: "x: y"}\n')
    assert with_values(TEXT, values) == expected


def test_any_changes_keep_the_comments():
    rng = random.Random(0)
    keys = ["name", "workload.vars.a", "workload.config.n", "batch.global", "batch.per_device"]
    keys += ["slurm.setup", "slurm.constraint", "grid.cpus_per_gpu", "grid.vary.workload.seed"]
    choices = ["a", "null", "a#b, {c}", "two\nlines", "é\xa0\x85", "", None, ["x", "y z"]]
    for _ in range(40):
        values = values_of(TEXT)
        for key in rng.sample(keys, 3):
            assign(values, key, rng.choice(choices))
        del values["batch"][rng.choice(["per_device", "grad_accum"])]
        del values["grid"]["gpus"]
        text = with_values(TEXT, values)
        assert values_of(text) == values
        assert all(comment in text for comment in COMMENTS), text


@pytest.mark.parametrize(
    "text",
    [
        "batch: {per_device: &n 8, grad_accum: *n}\n",
        "batch: {grad_accum: &n 8, per_device: *n}\n",
        "batch:\n  <<: {per_device: 8, grad_accum: 8}\n",
        "{batch: {grad_accum: 8}}",
    ],
)
def test_aliases_and_merges_still_give_the_values(text):
    values = deepcopy(values_of(text))
    values["batch"]["per_device"] = "16"
    assert values_of(with_values(text, values)) == {
        "batch": {"per_device": "16", "grad_accum": "8"}
    }


def test_text_is_quoted_where_its_spelling_would_give_it_a_type():
    assert as_yaml("10", "slurm.account") == "10"
    assert as_yaml(["10", 10, "no"], "grid.vary.workload.model") == '["10", 10, "no"]'
