"""`request` and `report` on files that the user has worked on."""

from pathlib import Path

import pytest

from support.commands import hpcbench

PROPOSAL = "slurm: {site: leonardo}\nexperiments:\n  - {name: tests, gpus: 4, hours: 2, runs: %d}\n"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.yaml").write_text(PROPOSAL % 20)


def append(path, text):
    content = Path(path).read_bytes() + text
    Path(path).write_bytes(content)
    return content


def test_json_writes_no_file():
    assert "gpu_hours" in hpcbench("request", "p.yaml", "--json").stdout
    assert list(Path().iterdir()) == [Path("p.yaml")]


def test_a_second_request_keeps_edits_and_gives_the_new_figures():
    hpcbench("request", "p.yaml", "--form", "eurohpc")
    names = ("p-files/request.tex", "p-files/form-eurohpc.csv")
    edited = {name: append(name, b"my paragraph") for name in names}
    Path("p.yaml").write_text(PROPOSAL % 731)
    said = hpcbench("request", "p.yaml").stderr
    assert {name: Path(name).read_bytes() for name in names} == edited
    assert all(name in said for name in (*names, "p-files/request.new.tex"))
    assert all(
        "731" in Path("p-files", name).read_text() for name in ("request.new.tex", "request.md")
    )
    assert not Path("p-files/form-eurohpc.md").exists()


def test_an_annotated_request_is_kept():
    hpcbench("request", "p.yaml")
    annotated = append("p.pdf", b"% a reviewer's note\n")
    shown = hpcbench("request", "p.yaml").stdout
    assert Path("p.pdf").read_bytes() == annotated
    assert shown.endswith("Text and tables: p.new-files\nRequest: p.new.pdf\n")


def test_an_annotated_report_is_kept():
    Path("t.csv").write_text("gpus,samples/s\n1,5\n")
    hpcbench("report", "t.csv")
    annotated = append("report.pdf", b"% a reviewer's note\n")
    shown = hpcbench("report", "t.csv").stdout
    assert Path("report.pdf").read_bytes() == annotated
    assert shown.endswith("Figures and tables: report.new-files\nReport: report.new.pdf\n")
