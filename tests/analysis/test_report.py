"""Real PDFs, read back."""

import csv
import re
import shutil
from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from pypdf import PdfReader

from hpcbench import InputError
from hpcbench.analysis import Budget, analyze, compare, report
from hpcbench.analysis.formatting import about, rounded_up
from hpcbench.analysis.reporting.sections import scaling_document
from hpcbench.analysis.reporting.table_files import as_latex
from hpcbench.analysis.reporting.tables import Group, Table, text
from support.published import REFERENCE
from support.results import empty_campaign, fail, finish, simulated, simulated_campaign

pytestmark = pytest.mark.slow

NAME = "=é#a_b$x$\\n"
BUDGET = Budget(tokens="300B", runs=2)


def text_of(pdf):
    return " ".join(" ".join(page.extract_text() for page in PdfReader(pdf).pages).split())


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """Half failed, oddly named, and with everything that a result can hold."""
    campaign = empty_campaign(
        tmp_path_factory.mktemp("report") / "campaign",
        NAME,
        batch={"per_device": 64},
        grid={"gpus": [1, 2, 8, 16], "cpus_per_gpu": [1, 4], "repeats": 2},
        slurm={"env": {"HF_TOKEN": "hf_hush"}},
    )
    fail(campaign, campaign.runs[0], "preempted")
    for run in campaign.runs:
        if run.gpus == 16:
            fail(campaign, run, "gpu-oom", '#panic("x") $ *out of* memory')
            continue
        fields = simulated(run, noise=1 + run.repeat / 200)
        fields["metrics"] |= {"compile_s": 41.5, "latency_s": {"p50": 0.123, "p99": 0.456}}
        operators = [{"name": "aten::addmm", "calls": 9, "self_time_s": 0.1, "share": 0.5}]
        drift = 'step times drift #panic("x") $ *out of* step'
        warnings = [{"check": "drift", "message": drift}] * (run.gpus == 2)
        fields |= {"evaluation": {"f1": 0.8125}, "operators": operators, "warnings": warnings}
        finish(campaign, run, **fields)
    (folder := campaign.submission_folder("g8-c4")).mkdir(parents=True)
    (folder / "batch.sh").write_text("#SBATCH --nodes=2\nexport HF_TOKEN=hf_hush\n")
    return campaign


@pytest.fixture(scope="module")
def pdf(campaign):
    return report(analyze(campaign.folder, budget=BUDGET))


def test_the_report_says_everything(campaign, pdf):
    assert pdf == campaign.folder / "report.pdf"
    words = text_of(pdf)
    analysis = analyze(campaign.folder, budget=BUDGET)
    request = analysis.budget.query("series == 2 and size == 8").gpu_hours.item()
    for expected in (
        "Run on 8 GPUs",
        "Use 4 cores per GPU",
        f"We request {rounded_up(request)} GPU-hours",
        f"Baseline: {about(analysis.headline.baseline.metrics.tokens_per_s)} tokens/s on 1 GPU",
        *("Weak scaling", "Cores per GPU", "Forecast and budget", "Method and provenance"),
        *("MFU", "21.00", "41.5", "456", "0.8125", "aten::addmm", "kWh", "step times drift"),
        *("torch 2.13.0", '#panic("x") $ *out of* step', "among them all on 16 GPUs"),
        *("Scaling of training gpt2 on 1 to 8 GPUs", f"from “{NAME}”"),
    ):
        assert expected in words
    folder = pdf.with_name("report-files")
    jobs = (folder / "jobs.csv").read_text(encoding="utf-8-sig")
    for expected in ("8164_2", "weak-g16-c4-r2", "failed (gpu-oom)", "failed (preempted)"):
        assert expected in jobs and expected not in words
    assert "repeats: 2" in (folder / "spec.yaml").read_text(encoding="utf-8")
    script = (folder / "batch-scripts.txt").read_text()
    assert "#SBATCH --nodes=2" in script and "HF_TOKEN" not in script
    assert "Strong scaling" not in words
    assert "hf_hush" not in words
    assert "#SBATCH" not in words and "*out of* memory" not in words
    assert re.findall(r"Figure (\d+)\.", words) == ["1", "2", "3", "4", "5"]


def test_the_first_page_states_the_request_once_in_plain_terms(campaign, pdf):
    first = " ".join(PdfReader(pdf).pages[0].extract_text().split())
    analysis = analyze(campaign.folder, budget=BUDGET)
    assert first.count(rounded_up(analysis.chosen_cost(analysis.headline).request)) == 1
    assert "tokens/s" in first and "built-in" in first
    assert f"{NAME}, weak scaling" not in text_of(pdf)
    assert "samples/s" not in first and not re.search(r"(?i)series \d", first)


def test_variants_are_drawn_by_speed_and_none_is_dropped_in_silence(tmp_path):
    batches = list(range(4, 60, 4))
    simulated_campaign(tmp_path, grid={"gpus": [1, 2], "vary": {"batch.per_device": batches}})
    document = scaling_document(analyze(tmp_path, budget=BUDGET))
    scaling, _, _, breakdown = document.figures.values()
    assert scaling.axes[0].get_ylabel() == "Throughput (tokens/s)"
    assert [axes.get_ylabel() for axes in breakdown.axes[1:]] == [
        "Lost to communication",
        "MFU",
    ]
    assert any(block.get("text", "").startswith("Not drawn") for block in document.blocks)
    (budget,) = (table for name, table in document.tables.items() if name.endswith("budget"))
    assert len(budget.groups) == len(batches)


def test_where_nodes_are_billed_whole_the_figures_agree_with_the_advice(tmp_path):
    slurm = {"gpus_per_node": 8, "billing": {"whole_nodes": True}}
    simulated_campaign(tmp_path, grid={"gpus": [1, 4, 8, 16, 32]}, slurm=slurm)
    analysis = analyze(tmp_path, budget=BUDGET)
    document = scaling_document(analysis)
    scaling, _, _, outlook = document.figures.values()
    sizes, efficiencies = scaling.axes[1].lines[0].get_data()
    assert list(sizes) == [8, 16, 32] and efficiencies[0] == 1
    sizes, costs = outlook.axes[1].lines[0].get_data()
    assert list(costs) == list(analysis.budget.billed[:5]) and sizes[costs.argmin()] == 8
    tiles = next(block["tiles"] for block in document.blocks if block["kind"] == "tiles")
    assert tiles[2][:2] == ("Efficiency against 8 GPUs", f"{efficiencies[-1]:.1%}")


def test_a_notebook_can_show_the_figures_without_pyplot(tmp_path):
    (table := tmp_path / "t.csv").write_text("gpus,samples/s\n1,5\n2,9\n")
    figures = analyze(table).figures()
    assert figures["figure-1-scaling"]._repr_png_().startswith(b"\x89PNG")
    assert "data:image/png" in figures._repr_html_()


def test_figures_are_vectors_and_lie_beside_it_with_the_tables(pdf):
    pages = PdfReader(pdf).pages
    assert not any(page.images for page in pages)
    assert round(pages[0].mediabox.width) == 595
    folder = pdf.with_name("report-files")
    stems = {
        kind: {p.stem for p in folder.glob(f"*.{kind}")} for kind in ("pdf", "png", "csv", "tex")
    }
    assert stems["pdf"] == stems["png"] and len(stems["pdf"]) == 5
    numbered = [stem for stem in stems["csv"] if re.match(r"table-\d", stem)]
    assert stems["csv"] == stems["tex"] and len(numbered) == text_of(pdf).count("Table ")
    with Image.open(folder / "figure-1-weak-scaling.png") as image:
        assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01)


def test_exported_tables_keep_every_digit_and_names_stay_text(campaign, pdf):
    def rows(pattern):
        (path,) = pdf.with_name("report-files").glob(pattern)
        return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))

    expected = analyze(campaign.folder).points
    assert [float(row["efficiency"]) for row in rows("*-scaling.csv")] == list(expected.efficiency)
    assert rows("jobs.csv")[0]["source"].startswith(f"'{NAME}")
    latex = as_latex(Table([text("a", "50%")], [Group("", [{"a": NAME}, {"a": "[1] {&}~^"}])]))
    assert latex.splitlines()[2:-2] == [
        r"50\% \\",
        r"\hline",
        r"=é\#a\_b\$x\$\textbackslash{}n \\",
        r"{[}1] \{\&\}\textasciitilde{}\textasciicircum{} \\",
    ]


def test_a_moved_campaign_gives_the_same_bytes(campaign, pdf, tmp_path, monkeypatch):
    moved = shutil.copytree(campaign.folder, tmp_path / "elsewhere")
    (moved / "report.pdf").unlink()
    monkeypatch.setenv("PATH", "")
    assert report(analyze(moved, budget=BUDGET)).read_bytes() == pdf.read_bytes()


def test_one_cpu_point_on_letter_paper_leaves_out_what_it_lacks(tmp_path):
    campaign = empty_campaign(tmp_path, workload={"device": "cpu"}, local=True)
    finish(campaign, campaign.runs[0], {"samples_per_s": 5, "step_time_s": 1.6})
    pdf = report(analyze(tmp_path, budget=Budget(samples=1e6)), paper="letter", title="Mine #1")
    words = text_of(pdf)
    assert words.startswith("Mine #1")
    assert round(PdfReader(pdf).pages[0].mediabox.width) == 612
    assert "1 CPU rank" in words and "says nothing about scaling" in words
    for absent in ("GPU", "Forecast", "Figure", "Where time", "Cores per", "Batch script"):
        assert absent not in words


def test_only_hpcbenchs_own_files_are_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (table := tmp_path / "t.csv").write_text("gpus,samples/s\n1,5\n")
    assert report(table).resolve() == tmp_path / "report.pdf"
    folder = tmp_path / "report-files"
    (folder / "notes.txt").write_text("mine")
    table.write_text("Weak scaling\ngpus,samples/s\n1,7\n")
    assert "7 samples/s" in text_of(report(table))
    assert (folder / "notes.txt").exists() and not (folder / "table-1-scaling.csv").exists()

    (tmp_path / "other-files").mkdir()
    for mine, output in [
        ("thesis.pdf",) * 2,
        ("other-files/table-1-weak-scaling.csv", "other.pdf"),
    ]:
        (tmp_path / mine).write_text("mine")
        written = report(table, output)
        assert written.name == output.replace(".pdf", ".new.pdf")
        assert "7 samples/s" in text_of(written)
        assert (tmp_path / mine).read_text() == "mine"
    with pytest.raises(InputError, match=r"ends in \.pdf"):
        report(table, table)


def test_a_comparison_as_a_pdf(tmp_path):
    grid = {"gpus": [1, 2], "repeats": 3}
    a = simulated_campaign(tmp_path / "a", "_" + NAME, grid=grid)
    b = simulated_campaign(
        tmp_path / "b", "_" + NAME, grid=grid, slowdown=1.5, workload={"seed": 7}
    )
    words = text_of(report(compare(a.folder, b.folder), tmp_path / "new" / "c.pdf"))
    assert "significantly slower at 2" in words and "seed 42 7" in words
    assert words.count(f"_{NAME}, weak scaling") == 2  # In the figure's legend, and in the table.


def test_labels_neither_overlap_nor_leave_the_figure(tmp_path):
    grid = {"gpus": [1, 2, 3, 4, 8, 12, 16, 64, 1024, 4096], "cpus_per_gpu": [1, 2, 3, 4, 8, 16]}
    simulated_campaign(tmp_path / "grid", grid=grid)
    figures = [*analyze(tmp_path / "grid").figures().values()]
    figures += analyze(REFERENCE[3].write(tmp_path)).figures().values()
    assert len(figures) == 7
    for figure in figures:
        FigureCanvasAgg(figure).draw()
        frame = figure.bbox.padded(1)
        (left, bottom), (right, top) = figure.get_tightbbox().get_points() * figure.dpi
        assert frame.contains(left, bottom) and frame.contains(right, top)
        for axes in figure.axes:
            boxes = [label.get_window_extent() for label in [*axes.get_xticklabels(), *axes.texts]]
            assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_a_long_table_is_cut_in_the_pdf_alone(tmp_path):
    rows = [f"1,{n},m{n}" for n in range(1, 171)]
    (path := tmp_path / "t.csv").write_text("\n".join(["gpus,samples/s,model", *rows]))
    document = scaling_document(analyze(path))
    block = [block for block in document.blocks if block["kind"] == "table"][1]
    assert len(block["groups"]) == 120
    assert "The last 50 rows are only in table-2-scaling.csv" in block["caption"]
    assert len(document.tables["table-2-scaling"].groups) == 170


@pytest.mark.parametrize(
    ("value", "shown"), [(1234.01, "1,235"), (100.0, "100"), (0.012301, "0.0124"), (99.96, "100")]
)
def test_a_request_is_never_rounded_down(value, shown):
    assert rounded_up(value) == shown


def test_campaigns_of_one_name_each_show_their_own_spec(tmp_path):
    for seed in (7, 8):
        campaign = simulated_campaign(tmp_path / str(seed), workload={"seed": seed})
        manifest = campaign.manifest.model_copy(update={"id": "gpt2"})  # As 0.1 wrote it.
        (campaign.folder / "campaign.json").write_text(manifest.model_dump_json())
    files = scaling_document(analyze(tmp_path / "7", tmp_path / "8")).files
    assert "seed: 7" in files["spec-1.yaml"] and "seed: 8" in files["spec-2.yaml"]


def test_a_grown_campaign_shows_its_whole_spec(tmp_path):
    first = simulated_campaign(tmp_path / "first", grid={"gpus": [1, 2]})
    assert first.add(empty_campaign(tmp_path / "later", grid={"gpus": [8]}).manifest)
    assert "gpus: [1, 2, 8]" in scaling_document(analyze(first.folder)).files["spec.yaml"]


def test_an_unchanged_script_is_explained_in_words(tmp_path):
    campaign = empty_campaign(tmp_path / "own", grid={"gpus": [1, 2], "repeats": 1})
    for run in campaign.runs:
        fields = simulated(run) | {"unknown": {"data_wait_share": "no DataLoader was seen"}}
        fields["observed"] = {"taken_as": {"token": "an id, including any padding"}}
        finish(campaign, run, **fields)
    printed = text_of(report(analyze(campaign.folder)))
    assert "Wait for data not known: no DataLoader was seen" in printed
    assert "data_wait_share" not in printed
    assert "including any padding" in printed and "they may include it" in printed
