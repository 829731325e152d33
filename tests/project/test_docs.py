"""The manual's commands run, its specs load, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import typer

import hpcbench
from hpcbench.analysis.request.proposal_file import read_proposal
from hpcbench.cli import app
from hpcbench.store.verdict import Cause, State

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PAGES["../benchmarks/README.md"] = ROOT / "benchmarks/README.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(name, language):
    found = FENCE.findall(PAGES[name].read_text())
    return [text.replace("\\\n", " ") for kind, text in found if kind == language]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    page = PAGES[name]
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
    assert name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES["README.md"].read_text()


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "yaml")])
def test_specs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    (tmp_path / "job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH --gres=gpu:4\nsrun python train.py\n"
    )
    for text in blocks(name, "yaml"):
        (tmp_path / "page.yaml").write_text(text)
        if re.search(r"(?m)^experiments:", text):
            assert read_proposal(tmp_path / "page.yaml").experiments
        else:
            assert hpcbench.load_spec(tmp_path / "page.yaml").grid.gpus


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "sh")])
def test_commands_that_need_a_real_cluster_at_least_parse(name):
    group = typer.main.get_command(app)
    for line in re.findall(r"(?m)^hpcbench (?!-)([^|>\n]*)", "\n".join(blocks(name, "sh"))):
        command, *arguments = shlex.split(line, comments=True)
        assert group.commands[command].make_context(command, arguments).params


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "console")])
def test_console_sessions(name, cluster, preloaded, tmp_path):
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for line in re.findall(r"(?m)^\$ (.*)", "\n".join(blocks(name, "console"))):
        done = subprocess.run(
            ["bash", "-c", line],
            cwd=tmp_path,
            env=os.environ | path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("running.md", typing.get_args(Cause)),
        ("running.md", typing.get_args(State)),
        ("api.md", [name for name in hpcbench.__all__ if name != "__version__"]),
    ],
)
def test_pages_leave_nothing_out(name, words):
    text = PAGES[name].read_text()
    assert [word for word in words if f"`{word}" not in text] == []
