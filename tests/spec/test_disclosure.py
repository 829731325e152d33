"""A document shows a setting only if it is known to be harmless."""

import json
import shlex
import string
from typing import get_args, get_origin

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.spec import Spec, disclosure
from hpcbench.spec.disclosure import shown
from hpcbench.spec.values import Section


def places(secret):
    """Where a user may write a credential, with nothing to say that it is one."""
    words = [secret, "--with", secret, f"--with={secret}", f"a.b={secret}", f"-p{secret}"]
    words += ["sh", "-c", f"echo {secret}", json.dumps({"a": secret}), f"s3://{secret}@a/{secret}"]
    return {
        "workload": {
            "args": words,
            "command": words,
            "vars": {"a": secret, "b": f"--with {secret}"},
            "data": {"source": f"https://me:{secret}@localhost/{secret}?a={secret}"},
        },
        "slurm": {
            "env": {"LAB": secret, "LAB_DIR": secret},
            "setup": [secret],
            "options": {"comment": secret},
            "container": {"args": words},
            **dict.fromkeys(("launcher", "srun_args", "torchrun_args"), words),
        },
    }


@pytest.mark.parametrize("secret", ["swordfish", "hunter2", "correct horse", "it's", "a" * 40])
def test_free_text_is_hidden_though_nothing_marks_it(secret):
    assert secret not in json.dumps(shown(places(secret)))


@given(st.randoms(use_true_random=True), st.sampled_from(["", "/", "--", "hf_"]), st.booleans())
def test_a_key_is_hidden_also_as_a_label_a_path_or_a_name(chance, start, padded):
    key = "".join(chance.choices(string.ascii_letters + string.digits, k=32))
    secret = start + key + "=" * padded
    values = places(secret) | {"config": {"a": secret}, "env": {"NCCL_A": secret}}
    assert key not in json.dumps(shown(values, as_label=True))


def test_ordinary_settings_are_shown():
    arguments = "python train.py --experts-per-token 0.1 --max-tokens 5000000000 --dtype bf16 -n 4 "
    arguments += "--use-auth-token --lr=1e-3 model.n_layer=2 --out {attempt_dir}/out --batch "
    arguments += "{micro_batch} --data /scratch/me/c4-en configs/Llama-3.1-8B.yaml --sizes 1,2,4"
    values = {
        "workload": {
            "args": arguments.split(),
            "model": "HuggingFaceTB/SmolLM2-135M",
            "config": {"pad_token_id": 0, "activation_function": "gelu_new"},
        },
        "grid": {"vary": {"workload.vars.norm": ["rms", "layer_norm", "", "--fused"]}},
        "slurm": {
            "partition": "boost_usr_prod",
            "modules": ["cuda/12.1"],
            "env": {"NCCL_IB_HCA": "mlx5_0,mlx5_1", "HF_HOME": "/scratch/hf", "MY_SWITCH": "1"},
        },
    }
    assert shown(values) == values


def test_a_harmless_form_is_hidden_where_its_name_says_that_it_is_a_credential():
    words = shlex.join(["--password", "1234", "-p", "1234", "--api-key=abc", "--lr", "1"])
    expected = "--password REDACTED -p REDACTED --api-key=REDACTED --lr 1"
    assert shown(words, "args", as_label=True) == expected


def test_a_section_that_was_varied_as_a_whole():
    assert shown('{"a": "one two", "n": "4"}', "vars") == '{"a": "REDACTED", "n": "4"}'


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *get_args(field.annotation)]
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        if inner:
            yield from keys_of(inner[0], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field.annotation


def test_every_mapping_and_command_line_of_the_spec_counts_as_free_text():
    keys = dict(keys_of(Spec))
    mappings = {key for key, kind in keys.items() if get_origin(kind) is dict}
    unlisted = {key for key in mappings if not disclosure.FREE_VALUES.search(f"{key}.a")}
    assert unlisted == {"grid.vary", "tune"}  # whose own keys are those of the spec
    lists = {key for key, kind in keys.items() if kind == tuple[str, ...]}
    unlisted = {key for key in lists if not disclosure.WORD_LISTS.search(key)}
    assert "workload.args" in lists and unlisted == {"slurm.setup"}  # which is never shown
