"""The export, with the real client offline, read back from the files that it would upload."""

import json
import shutil
import socket
import struct

import pytest

from hpcbench.findings import Finding
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.store.folder import Campaign, Manifest
from hpcbench.store.result import Asked, Metrics, Observed, Result, Steps
from support.commands import hpcbench

pytest.importorskip("wandb")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    """No login, no settings of the user's, and no server but a closed port of our own."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("API_KEY", "MODE", "PROJECT", "ENTITY"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture
def campaign(tmp_path):
    """Four runs: one done, one invalid, one with a damaged result, and one still to finish."""
    spec = Spec(name="gpt2", grid={"gpus": 2, "repeats": 4})
    manifest = Manifest(local=True, auto_device="cpu", workdir="", spec=spec, runs=expand(spec))
    campaign = Campaign.create(tmp_path / "gpt2", manifest)
    finish(campaign, 0)
    finish(campaign, 1, invalid=[Finding(check="loss", message="not finite")])
    (finish(campaign, 2) / "result.json").write_text("{")
    return campaign


def finish(campaign, index, **extra):
    job = make_jobs(campaign.spec, campaign.runs, "cpu")[index]
    campaign.claim(job)
    folder = campaign.attempt(job.run.id, 1).folder
    Result(
        format=1,
        asked=Asked.of(job),
        observed=Observed(world_size=2, device="cpu"),
        steps=Steps(time_s=[0.5, 0.25], data_wait_s=[0.125, 0], loss=[3.5, None]),
        metrics=Metrics(samples_per_s=42.5),
        **extra,
    ).write(folder)
    return folder


def uploads(campaign):
    """Each offline run's records by kind. The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(campaign.folder.glob("wandb/*/wandb/offline-run-*/*.wandb")):
        data, start, records = path.read_bytes(), 7, {}
        assert len(data) < 2**15, "records would be split across blocks"
        while start < len(data):
            (size,) = struct.unpack_from("<4xHx", data, start)
            record = Record.FromString(data[start + 7 : start + 7 + size])
            kind = record.WhichOneof("record_type")
            records.setdefault(kind, []).append(getattr(record, kind))
            start += 7 + size
        yield records


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_valid_result_becomes_a_run(campaign):
    flags = "--offline --project p --entity team --group g --tag a --tag b".split()  # noqa: SIM905
    done = hpcbench("export", campaign.folder, *flags)
    assert "exported: 1. Exported before: 0. Without a valid result: 3." in done.stdout
    assert "damaged" in done.stderr

    (records,) = uploads(campaign)
    run = records["run"][0]
    assert (run.project, run.entity, run.run_group, run.tags) == ("p", "team", "g", ["a", "b"])
    assert run.display_name == "weak-g2-c4-r1"
    config = values(run.config.update)
    assert (config["ranks"], config["observed"]["device"]) == (2, "cpu")
    steps = [values(row.item) for row in records["history"]]
    assert [(row["step/time_s"], row.get("step/loss")) for row in steps] == [
        (0.5, 3.5),
        (0.25, None),
    ]
    summary = values(item for each in records["summary"] for item in each.update)
    assert summary["samples_per_s"] == 42.5
    assert "mfu" not in summary
    assert not {"stats", "environment"} & set(records), "this machine passes for the run's"


def test_exporting_again_adds_only_what_is_new(campaign):
    def export():
        hpcbench("export", campaign.folder, env={"WANDB_MODE": "offline"})
        return sorted(records["run"][0].run_id for records in uploads(campaign))

    (first,) = export()
    finish(campaign, 3)
    both = export()
    assert len(both) == len({first, *both}) == 2

    # With no record of what was sent, the same ids still make W&B take them for the same runs.
    shutil.rmtree(campaign.folder / "wandb")
    assert export() == both


@pytest.mark.parametrize(
    ("flags", "env", "status", "message"),
    [
        ([], {}, 1, "use --offline"),
        ([], {"WANDB_MODE": "disabled"}, 2, "W&B is disabled"),
        (["--offline", "--project", "a/b"], {}, 2, "a/b"),
    ],
)
def test_what_cannot_be_exported_is_not_recorded_as_sent(campaign, flags, env, status, message):
    assert message in hpcbench("export", campaign.folder, *flags, env=env, status=status).stderr
    assert not list(campaign.folder.glob("wandb/*/sent/*"))


def test_two_campaigns_of_one_name_are_different_runs(campaign, tmp_path):
    twin = Campaign.create(tmp_path / "twin", campaign.manifest)
    finish(twin, 0)
    for each in (campaign, twin):
        hpcbench("export", each.folder, "--offline")
    assert len({next(uploads(each))["run"][0].run_id for each in (campaign, twin)}) == 2


def test_no_credential_is_exported(tmp_path):
    token, password, plain = "hf_" + "Q" * 30, "correct horse", "tr0ub4dor"
    args = ["--hub", token, "--password", password, f"https://me:{plain}@example.org/data"]
    workload = {"command": ["true"], "args": args, "vars": {"api_key": "k" * 9}}
    slurm = {"env": {"DB_PASSWORD": "only in slurm"}}
    spec = Spec(name="secret", workload=workload, grid={"gpus": 1, "repeats": 1}, slurm=slurm)
    manifest = Manifest(local=True, auto_device="cpu", workdir="", spec=spec, runs=expand(spec))
    campaign = Campaign.create(tmp_path / "secret", manifest)
    finish(
        campaign, 0, warnings=[Finding(check="x", message=f"it printed {password}, only in slurm")]
    )
    hpcbench("export", campaign.folder, "--offline")
    files = [path for path in (campaign.folder / "wandb").rglob("*") if path.is_file()]
    written = b"".join(path.read_bytes() for path in files)
    assert b"it printed REDACTED" in written and b"example.org" in written
    for secret in (token, "horse", plain, "k" * 9, "only in slurm"):
        assert secret.encode() not in written
