"""`hpcbench request`: the hours, the two pages and the files beside them."""

import csv
import json
import random
import re
import shutil
import subprocess

import pytest
from pypdf import PdfReader
from typer.testing import CliRunner

from hpcbench import InputError
from hpcbench.analysis.request.basis import assumptions
from hpcbench.analysis.request.benchmark_facts import workload
from hpcbench.analysis.request.costing import cost_proposal
from hpcbench.analysis.request.proposal_file import read_proposal
from hpcbench.analysis.request.proposal_findings import findings_of
from hpcbench.analysis.request.request_tables import form_table, hours_table, request_table
from hpcbench.cli import app
from support.results import empty_campaign, finish, simulated, simulated_campaign

THREE = """\
title: "A protein language model: 50% of $x_1$ & #2"
unit: node-hours
slurm: {site: leonardo}
experiments:
  - {name: final, from: xl, tokens: 300B, gpus: 16}
  - {name: "=ablations|*", from: t.csv, tokens: 50B, runs: 4}
  - {name: debugging, gpus: 2, hours: 2, runs: 20}
startup: 10m
checkpoint: {every: 2h, takes: 3m}
failures_per_1000_node_days: 5
contingency: 0.05
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("proposal")
    slurm = {"max_time": "12h", "env": {"HF_TOKEN": "hf_hush"}}
    campaign = empty_campaign(
        home / "xl", grid={"gpus": [1, 4, 16], "repeats": 2}, batch={"per_device": 64}, slurm=slurm
    )
    checkpoint = {"bytes": 3 * 2**30, "files": 4, "save_s": 18, "load_s": 9}
    for run in campaign.runs:
        finish(campaign, run, **simulated(run, 1 + run.repeat / 100), checkpoint=checkpoint)
    (home / "t.csv").write_text("gpus,tokens/s\n1,100000\n2,190000\n4,360000\n8,400000\n")
    (home / "md.csv").write_text("Strong scaling\nnodes,time (h)\n1,10\n2,6\n4,4\n")
    (home / "odd.csv").write_text("gpus,tokens/s\n1,1\n2,9\n")
    return home


def costed(home, text):
    (path := home / "p.yaml").write_text(text)
    return cost_proposal(read_proposal(path))


def invoke(*args):
    done = CliRunner().invoke(app, map(str, args), env={"COLUMNS": "80"}, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def pages_of(pdf):
    return [" ".join(page.extract_text().split()) for page in PdfReader(pdf).pages]


def test_three_experiments_add_up(home):
    found = costed(home, THREE).to_dict()
    final, ablations, debugging = found["experiments"]
    hours = final["hours"]
    assert (final["gpus"], final["nodes"], ablations["gpus"]) == (16, 4, 4)
    assert final["steps_per_run"] == pytest.approx(300e9 / (16 * 64 * 128), abs=1)
    assert hours["training"] == pytest.approx(final["steps_per_run"] * final["step_time_s"] / 3600)
    assert final["jobs_per_run"] == 6  # Leonardo's 24 hours, not the campaign's 12
    assert hours["startup"] == pytest.approx(6 / 6 + 5 * 9 / 3600)
    assert hours["checkpoints"] == pytest.approx(hours["training"] / 2 * 0.05, rel=0.05)
    failures = 5 / 1000 * 4 * hours["training"] / 24
    assert hours["lost"] == pytest.approx(failures * (1 + 1 / 6), rel=0.07)
    assert ablations["hours"]["training"] == pytest.approx(50e9 / 360_000 / 3600)
    assert [debugging[key] for key in ("gpu_hours", "node_hours", "billed")] == [80, 20, 640]
    total = 1.05 * sum(row["node_hours"] for row in found["experiments"])
    assert found["total"]["request"] == found["total"]["node_hours"] == pytest.approx(total)
    assert found["total"]["request_range"][0] < total < found["total"]["request_range"][1]


def test_overheads_default_to_what_was_measured_and_an_experiment_sets_its_own(home):
    own = "{name: b, from: xl, steps: 1M, startup: 0, checkpoint: {takes: 1m}}"
    rows = ["{name: a, from: xl, steps: 1M}", own, "{name: c, from: t.csv, tokens: 1B}"]
    text = f"experiments: [{', '.join(rows)}]"
    a, b, c = (
        {key: (found["basis"], found["value"] * 3600) for key, found in row["inputs"].items()}
        for row in costed(home, text).to_dict()["experiments"]
    )
    assert (a["startup"], a["save"]) == (("measured", pytest.approx(11.4)), ("measured", 18))
    assert (b["startup"], b["save"], b["load"]) == (("stated", 0), ("stated", 60), ("measured", 9))
    assert (c["startup"], c["save"]) == (("unknown", 0), ("unknown", 0))
    assert (a["every"][0], c["every"][0], a["failures"][0]) == ("advised", "assumed", "assumed")


def test_sizes_follow_the_sites_billing_and_the_tables_unit(home):
    rows = "[{name: a, from: t.csv, tokens: 1B, threshold: 95%}, {name: b, from: md.csv, gpus: 16}]"
    found = costed(home, f"slurm: {{site: lumi}}\nexperiments: {rows}").to_dict()
    a, b = found["experiments"]
    assert (found["unit"], a["gpus"], b["nodes"], b["hours"]["training"]) == (
        *("LUMI GPU-hours", 8, 2, 6),
    )
    assert b["billed"] == pytest.approx(b["gpu_hours"] / 2)
    alone = costed(home, "experiments: [{name: b, from: md.csv, runs: 3}]").to_dict()
    assert (alone["unit"], alone["total"]["gpu_hours"]) == ("node-hours", None)


def test_the_basis_names_each_exception(home):
    rows = [f"{{name: run {n}, from: xl, tokens: 1B}}" for n in range(8)]
    rows.append("{name: table, from: t.csv, tokens: 1B, gpus: 3, model: ESM-2}")
    proposal = costed(home, f"slurm: {{site: leonardo}}\nexperiments: [{', '.join(rows)}]")
    found = dict(assumptions(proposal))
    assert found["Checkpoint save"] == (
        "Neither measured nor counted for table; otherwise 18 seconds (measured)."
    )
    assert found["Speed"].startswith("Interpolated from other sizes for table; otherwise measured")
    assert "speed holds on Leonardo Booster at CINECA for run 0" in found["Speed"]
    table = hours_table(proposal)
    assert [field.cell(table.groups[0].rows[-1]) for field in table.fields[2:4]] == ["–", "–"]
    assert workload(proposal.timed[-1].series, proposal.timed[-1:]) == "t, ESM-2"


@pytest.mark.parametrize("tokens", ["2e9", "2 billion", "'2,000,000,000'", "0.002 Trillion"])
def test_an_amount_can_be_written_as_in_a_proposal(home, tokens):
    proposal = costed(home, f"experiments: [{{name: a, from: t.csv, tokens: {tokens}}}]")
    assert proposal.experiments[0].experiment.tokens == 2e9


def test_a_far_forecast_and_the_size_of_an_epoch_are_pointed_out(home):
    proposal = costed(home, "experiments: [{name: a, from: xl, epochs: 3, gpus: 128}]")
    assert "forecast from at most 16" in findings_of(proposal)[0].message
    assert any("an epoch is the 80,000 samples" in each.message for each in findings_of(proposal))


def test_a_table_of_steps_that_counts_their_tokens_gives_the_time_of_a_step(tmp_path):
    (tmp_path / "t.csv").write_text("gpus,steps/s,tokens per step\n1,2,4096\n")
    text = "experiments: [{name: a, from: t.csv, steps: 7200, scaling: strong}]"
    (row,) = costed(tmp_path, text).experiments
    assert (row.step_time_s, row.hours.training) == pytest.approx((0.5, 1))


def test_an_error_keeps_the_dashes_in_a_name_and_says_how_to_give_a_flag(tmp_path):
    (tmp_path / "a --fp16.csv").write_text("gpus,tokens/s\n1,5\n")
    with pytest.raises(
        InputError, match="samples: a --fp16 counts tokens, not samples; give tokens"
    ):
        costed(tmp_path, "experiments: [{name: a, from: a --fp16.csv, samples: 5}]")
    (tmp_path / "t.csv").write_text("gpus,time (s)\n1,10\n2,9\n")
    with pytest.raises(InputError, match=r"from: .*--scaling strong.*a key of the experiment"):
        costed(tmp_path, "experiments: [{name: a, from: t.csv}]")


def test_cpu_ranks_are_never_counted_as_gpus(tmp_path):
    simulated_campaign(tmp_path / "cpu", workload={"device": "cpu"}, grid={"gpus": [2]})
    found = costed(tmp_path, "experiments: [{name: a, from: cpu, tokens: 1B}]").to_dict()
    assert (found["unit"], found["total"]["gpu_hours"]) == ("core-hours", None)


def test_rows_multiply_out_and_add_up_and_more_work_never_costs_less(home):
    def figure(cell):
        return float(cell.replace(",", ""))

    chance = random.Random(0)
    for _ in range(20):
        top = {
            "slurm": {"site": chance.choice(["leonardo", "lumi", "perlmutter", "jean-zay"])},
            "unit": chance.choice([None, "gpu-hours", "node-hours"]),
            "startup": f"{chance.randint(0, 30)}m",
            "checkpoint": {"every": f"{chance.randint(10, 300)}m", "takes": "90s"},
            "contingency": chance.choice([0, 0.05, 0.17]),
        }
        rows = [
            {"name": f"e{n}", "runs": chance.randint(1, 50), "gpus": chance.choice([1, 2, 4, 8])}
            | chance.choice(
                [{"hours": 3}, {"from": "t.csv", "tokens": 10 ** chance.uniform(6, 12)}]
            )
            for n in range(chance.randint(1, 6))
        ]
        proposal = costed(home, json.dumps(top | {"experiments": rows}))
        found, machine = proposal.to_dict(), proposal.machine
        for row in found["experiments"]:
            hours = row["runs"] * sum(row["hours"].values())
            assert row["gpu_hours"] == pytest.approx(row["gpus"] * hours)
            nodes = row["gpus"] / machine.gpus_per_node
            if machine.bills_whole_nodes:
                nodes = row["nodes"]
            assert row["node_hours"] == pytest.approx(nodes * hours)
        for key in ("gpu_hours", "node_hours", "billed"):
            parts = [row[key] for row in (*found["experiments"], found["contingency"])]
            assert found["total"][key] == pytest.approx(sum(parts))
        for table in (
            request_table(proposal),
            *(form_table(proposal, f) for f in ("nhr", "eurohpc")),
        ):
            *printed, total = (figure(table.fields[-1].cell(row)) for row in table.groups[0].rows)
            assert sum(printed) == pytest.approx(total)
            assert total >= table.groups[0].rows[-1]["request"] * (1 - 1e-9)
        grown = chance.choice(rows)
        grown[chance.choice(["runs", "hours" if "hours" in grown else "tokens"])] *= 2
        assert costed(home, json.dumps(top | {"experiments": rows})).request > proposal.request


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{name: b, from: xl, token: 1B}", "token: unknown key; did you mean tokens?"),
        ("{name: b, from: xl, tokens: lots}", "tokens: lots is not a count"),
        ("{name: b, from: xl, tokens: 1B, samples: 1}", "samples: cannot be given with tokens"),
        ("{name: b, from: gone, tokens: 1B}", "from: .*gone: no such file"),
        ("{name: b, from: xl}", "from: the work in a run of gpt2 is not known; give samples"),
        ("{name: b, from: t.csv, samples: 5}", "samples: t counts tokens"),
        ("{name: b, from: t.csv, steps: 5}", "steps: t has no step time"),
        ("{name: b, from: xl, tokens: 1B, series: 3}", "series: there is no series 3"),
        ("{name: b, from: odd.csv, tokens: 1B}", "gpus: is required here. No size"),
        ("{name: b, from: odd.csv, tokens: 1B, gpus: 64}", "gpus: 64 cannot be forecast"),
        ("{name: b, from: md.csv, gpus: 6}", "gpus: md counts whole nodes of 4 GPUs"),
        ("{name: b, from: xl, tokens: 1B, startup: 13h}", "startup: 13 hours leave no time"),
        ("{name: b, from: xl, tokens: 1B, checkpoint: {every: 2}}", "checkpoint.every: 2 has no"),
        ("{name: b, gpus: 1, hours: '12:30'}", "hours: 12:30 is ambiguous; write 12h30m or"),
        ("{name: b, gpus: 1, hours: '1,500'}", "hours: 1,500 is not a number of hours"),
        ("{name: b, from: xl, tokens: '1,500'}", "tokens: 1,500 is not a count"),
        ("{name: b, hours: 2}", "gpus: is required"),
        ("{name: b, hours: 2, gpus: 1, tokens: 1B}", "tokens: needs `from`"),
        ("{name: b, hours: 2, gpus: 1, runs: 0}", "runs: should be greater"),
        ("{name: a, hours: 2, gpus: 1}", "name: a is given twice"),
        ("{gpus: 1, hours: 2}", "name: is required"),
    ],
)
def test_a_bad_experiment_is_named_with_its_line(home, line, message):
    with pytest.raises(InputError, match=rf"p\.yaml:3: {message}"):
        costed(home, f"experiments:\n  - {{name: a, from: xl, tokens: 1B}}\n  - {line}\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("contingency: 5", "contingency: 5 is not a share"),
        ("unit: days", "unit: 'days' is not a choice"),
        ("unit: node hours", "unit: the node-hours of a are not known; set slurm.site"),
        ("slurm: {site: leonard}", "slurm.site: no site leonard"),
        ("slurm: {max_time: soon}", "slurm.max_time: 'soon' is not a duration"),
        ("margin: 0.1", "margin: unknown key"),
    ],
)
def test_a_bad_setting_is_named_with_its_line(home, line, message):
    with pytest.raises(InputError, match=rf"p\.yaml:2: {message}"):
        costed(home, f"experiments: [{{name: a, gpus: 1, hours: 1}}]\n{line}\n")


def test_a_missing_file_offers_a_starter_that_works(tmp_path):
    path = tmp_path / "new.yaml"
    with pytest.raises(InputError, match=r"(?s)--starter.*experiments:"):
        invoke("request", path)
    assert not path.exists()
    invoke("request", path, "--starter")
    simulated_campaign(tmp_path / "runs" / "bench")
    assert len(cost_proposal(read_proposal(path)).experiments) == 3
    with pytest.raises(InputError, match="exists"):
        invoke("request", path, "--starter")


@pytest.mark.slow
def test_the_pages_and_the_files_beside_them(home):
    (path := home / "three.yaml").write_text(THREE)
    shown = invoke("request", path, "--form", "eurohpc").splitlines()
    assert max(map(len, shown[:-2])) <= 80 and shown[-1] == f"Request: {home / 'three.pdf'}"
    pages, folder = pages_of(home / "three.pdf"), home / "three-files"
    statement = re.search(r"We request [\d,]+ node-hours on Leonardo", pages[0])[0]
    assert len(pages) <= 2 and "built-in" in pages[0] and "workload.script" not in pages[0]
    assert "workload.script" in " ".join(shown)
    words = " ".join(pages)
    for expected in (
        *("50% of $x_1$ & #2", "InfiniBand", "gpt2", "fp16", "batch 64 per GPU"),
        *("sequence length 128", "Figure 1", "Production size", "GPU, per node", "Storage"),
        *("(assumed)", "(measured)", "cost least", "Contingency, 5%", "wall limit is 24 hours"),
    ):
        assert expected in words
    assert "Figure 2" not in words and "compl" not in words
    markdown, latex = ((folder / f"request.{kind}").read_text() for kind in ("md", "tex"))
    assert statement in markdown and r"| =ablations\|\* | 4 |" in markdown
    assert statement in latex and r"50\% of \$x\_1\$ \& \#2" in latex
    assert not any(b"hf_hush" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    final, ablations, *_ = csv.DictReader((folder / "form-eurohpc.csv").read_text().splitlines())
    assert ablations["Run type"] == "'=ablations|*"
    factors = [float(final[key]) for key in ("Runs", "Nodes", "Steps per run", "Time per step (s)")]
    product = factors[0] * factors[1] * factors[2] * factors[3] / 3600
    assert float(final["Total node-hours"]) == pytest.approx(product)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs texlive-latex-base")
def test_the_latex_compiles_whatever_the_names_hold(home):
    name = "[1] β-VAE ≥ 2 --lr \\undefined{ ~^ 蛋白 😀 Łódź"
    rows = [{"name": name, "from": "t.csv", "tokens": "1B", "code": "a_b.py"}]
    text = json.dumps({"title": name, "experiments": rows}, ensure_ascii=False)
    (path := home / "tex.yaml").write_text(text, encoding="utf-8")
    invoke("request", path)
    command = [
        "pdflatex",
        "-draftmode",
        "-halt-on-error",
        "-interaction=nonstopmode",
        "request.tex",
    ]
    done = subprocess.run(command, cwd=home / "tex-files", capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


@pytest.mark.slow
def test_the_most_experiments_still_fit_two_pages(tmp_path):
    rows = []
    for n in range(30):
        name = f"experiment {n} with a fairly long name"
        sizes = "".join(f"{2**k},{(n + 1) * 1.9**k}\n" for k in range(8))
        (tmp_path / f"{n}.csv").write_text(f"gpus,samples/s\n{sizes}")
        rows.append({"name": name, "from": f"{n}.csv", "samples": "1M"})
    text = json.dumps({"slurm": {"site": "lumi"}, "experiments": rows})
    (path := tmp_path / "p.yaml").write_text(text)
    found = json.loads(invoke("request", path, "--json", "--paper", "letter", "-o", tmp_path))
    pages = pages_of(tmp_path / "p.pdf")
    assert len(found["experiments"]) == 30 and len(pages) == 2
    assert all(row["name"] in pages[0] for row in rows) and "left out" in pages[1]
    assert (tmp_path / "p-files" / "request.md").read_text().count(
        "| Nodes | GPUs | samples/s |"
    ) == 30
