import errno
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpcbench.atomic_files import write_once
from support.commands import hpcbench, write_spec


@pytest.mark.parametrize("hard_links", [True, False])
def test_exactly_one_writer_wins(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: write_once(tmp_path / "file", str(n)), range(32)))
    assert won.count(True) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == [str(won.index(True))]


@pytest.mark.parametrize(
    ("command", "file"),
    [("init disk/new.yaml", "new.yaml"), ("submit bench.yaml --local --out disk", "campaign.json")],
)
def test_a_full_disk_names_the_file(tmp_path, command, file):
    write_spec(tmp_path, workload={"command": ["true"], "device": "cpu"}, grid={"gpus": 1})
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        (disk / "filler").write_bytes(bytes(4096))
        refusal = hpcbench(*command.split(), cwd=tmp_path, status=1).stderr
        assert refusal.splitlines()[-1] == f"disk/{file}: No space left on device"
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds no campaign.json"),
        ('{"format": 1, "id"', "campaign.json: damaged"),
        (json.dumps({"format": 2}), "has format 2, and this hpcbench reads up to 1; upgrade"),
    ],
)
def test_a_folder_that_is_not_a_campaign_of_ours(tmp_path, content, message):
    if content:
        (tmp_path / "campaign.json").write_text(content)
    assert message in hpcbench("status", tmp_path, status=2).stderr
