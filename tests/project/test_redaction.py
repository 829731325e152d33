"""The terminal masks the credentials that it recognises, and nothing else."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.redaction import credentials, redact, redact_text

SECRET = "Zq7xK2mVb9TtR4wYc8NfLp3s"
CHARACTERS = "aZ1 \t\n'\"\\$()[]{},;:=#&-é"


@pytest.mark.parametrize(
    "values",
    [
        {"slurm": {"env": {"HF_TOKEN": SECRET}}},
        {"slurm": {"env": {"WANDB_KEY": SECRET}}},
        {"slurm": {"env": {"GITHUB_PAT": SECRET}}},
        {"slurm": {"env": {"SLURM_JWT": SECRET}}},
        {"slurm": {"env": {"PGPASSWORD": f"two {SECRET}"}}},
        {"slurm": {"env": {"https_proxy": f"http://me:p@{SECRET}@proxy:3128"}}},
        {"slurm": {"setup": [f"export HF_TOKEN='one {SECRET}'; echo done"]}},
        {"slurm": {"setup": [f'curl -H "Authorization: Bearer {SECRET}" localhost']}},
        {"slurm": {"setup": [f"curl -u me:{SECRET} localhost"]}},
        {"slurm": {"setup": [f"wandb login {SECRET}"]}},
        {"slurm": {"setup": [f"wandb login --relogin {SECRET}"]}},
        {"slurm": {"setup": [f"docker login -u me -p {SECRET} localhost"]}},
        {"slurm": {"setup": [f"echo {SECRET} | docker login --password-stdin localhost"]}},
        {"slurm": {"setup": [f"aws configure set aws_secret_access_key {SECRET}"]}},
        {"slurm": {"setup": [f"hf auth login --token {SECRET}"]}},
        {"slurm": {"srun_args": [f"--export=ALL,API_KEY={SECRET}"]}},
        {"slurm": {"container": {"args": ["--env", f"HF_TOKEN={SECRET}"]}}},
        {"workload": {"args": ["--password", f"one {SECRET}"]}},
        {"workload": {"args": [f"--password=one {SECRET}"]}},
        {"workload": {"args": ["--header", f"Authorization: Basic {SECRET}"]}},
        {"workload": {"args": [f"+logger.wandb.apiKey={SECRET}"]}},
        {"workload": {"args": ["--config", json.dumps({"lr": 1, "hub_token": f"a {SECRET}"})]}},
        {"workload": {"args": [f"hf_{SECRET}"]}},
        {"workload": {"command": ["sh", "-c", f"train --hf-token {SECRET} --lr 1"]}},
        {"workload": {"data": {"source": f"https://localhost/a.csv?x=1&token={SECRET}"}}},
        {"workload": {"config": {"use_auth_token": SECRET}}},
        {"grid": {"vary": {"workload.vars.api_key": [SECRET, SECRET + "2"]}}},
    ],
)
def test_a_credential_is_hidden_and_reported(values):
    assert SECRET not in json.dumps(redact(values))
    assert any(SECRET in secret for _, secret in credentials(values))


def test_ordinary_settings_are_shown():
    arguments = "--experts-per-token 0.1 --max-tokens 5 --tokenizer gpt2 --eos-token <eos> "
    arguments += "--label-key label --use-auth-token --lr 1e-3 model.n_layer=2 --token-file a.txt"
    values = {
        "workload": {"args": arguments.split(), "config": {"pad_token_id": 0}},
        "slurm": {
            "env": {"NCCL_DEBUG": "INFO", "HF_HOME": "/scratch/hf", "MY_SWITCH": "1"},
            "setup": [
                "export HF_TOKEN=$(cat ~/.token)",
                "export PATH=/opt/bin:$PATH",
                "docker login -p $KEY localhost",
            ],
        },
    }
    assert redact(values) == values
    assert list(credentials(values)) == []


def test_a_placeholder_after_a_secret_flag_stands_for_a_credential():
    workload = {"args": ["--hf_token", "{a}", "--norm", "{b}"], "vars": {"a": SECRET, "b": "rms"}}
    assert list(credentials({"workload": workload})) == [("workload.args", SECRET)]


def test_a_log_line_loses_the_shells_secrets(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "two words")
    monkeypatch.setenv("PWD", "/scratch/me")
    assert redact_text("/scratch/me: two words refused") == "/scratch/me: REDACTED refused"


def test_a_log_line_loses_the_specs_credentials():
    settings = {"slurm": {"env": {"DB_PASSWORD": "two words"}}}
    line = "KeyError: 'loss' after login as me/two words"
    assert redact_text(line, settings) == "KeyError: 'loss' after login as me/REDACTED"


@given(st.text(CHARACTERS), st.text(CHARACTERS), st.sampled_from(["HF_TOKEN", "db_password"]))
def test_any_value_of_a_variable_or_a_password_is_hidden_whole(before, after, name):
    value = f"x{before}{SECRET}{after}"
    script = f"#SBATCH --time=5\nexport {name}={shlex.quote(value)}\nexport NCCL_DEBUG=INFO"
    expected = f"#SBATCH --time=5\nexport {name}=REDACTED\nexport NCCL_DEBUG=INFO"
    assert redact_text(script) == expected
    words = ["--password", value, "--lr", "1"]
    assert redact(words, "args") == ["--password", "REDACTED", "--lr", "1"]
