"""Commands whose output cannot be written, and text that a terminal must not be given."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import hpcbench
from hpcbench.cli.output import printable
from support.campaigns import ONE, Bench, start
from support.commands import hpcbench as cli

pytestmark = pytest.mark.slow


def run(shell_line, *arguments):
    argv = ["sh", "-c", shell_line, "sh", sys.executable, "-m", "hpcbench", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True)


def test_output_that_cannot_be_written():
    bench = Bench("print ncclSystemError: \x1b]0;title\x07\x1b[2Jcafé 試験\x1bc\x08", out="runs/é")
    bench.submit(local=True)
    shown = cli("status", bench.folder).stdout
    assert "café 試験" in shown
    assert shown.replace("\n", "").isprintable()
    assert "caf\\xe9" in cli("status", bench.folder, env={"PYTHONIOENCODING": "ascii"}).stdout
    for arguments in (["status", bench.folder], ["logs", bench.folder, ONE], ["--help"]):
        done = run('"$@" >&-', *arguments)
        assert (done.returncode, done.stderr) == (0, "")
    done = run('"$@" >/dev/full', "status", bench.folder, "--json")
    assert (done.returncode, done.stderr) == (1, "standard output: No space left on device\n")

    bench.fault(None)
    reader, writer = os.pipe()
    os.close(reader)
    assert start("resubmit", bench.folder, stdout=writer, stderr=writer).wait() == 0
    os.close(writer)
    assert bench.states() == ["done"]


def test_names_that_the_locale_or_json_cannot_hold():
    bench = Bench(name="試験")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "UTF-8" in cli("submit", bench.spec, "--local", env=ascii_only, status=2).stderr
    with pytest.raises(hpcbench.InputError, match="a path in UTF-8"):
        hpcbench.submit(bench.spec, os.fsdecode(b"caf\xe9"), local=True)
    assert list(Path().iterdir()) == [Path(bench.spec.name)]


def test_a_deeply_nested_manifest():
    Path("campaign.json").write_text('{"spec":' + "[" * 100_000 + "]" * 100_000 + "}")
    assert "campaign.json: damaged" in cli("status", ".", status=2).stderr


def test_submit_adds_to_a_campaign_without_its_spec_file():
    bench = Bench()
    bench.submit("slurm.time=7m", local=True)
    bench.spec.unlink()
    cli("submit", bench.folder, "--set", "grid.repeats=2")
    assert bench.states() == ["done", "done"]
    assert len(bench.starts()) == 2


def test_no_control_character_gets_through():
    for each in map(chr, [*range(0xA0), 0x202E]):
        for text in (f"a{each}[31mb", f"\x1b{each}\x1b", f"\x1b]8;;{each}"):
            assert printable(text).replace("\n", "").replace("\t", "").isprintable()
