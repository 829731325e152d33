"""Tables as people save them."""

import datetime as dt

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from hpcbench import InputError
from hpcbench.analysis import analyze
from hpcbench.analysis.readers.scaling_tables import numbers, sheets
from hpcbench.analysis.readers.scaling_tables.headings import classify

TIMES = {1: 3723.5, 2: 1900.0, 4: 1000.25}
CLEAN = "gpus,time (s)\n1,3723.5\n2,1900\n4,1000.25\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **flags):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return analyze(path, **{"scaling": "strong"} | flags)

    return read


def times_of(analysis):
    (series,) = analysis.series
    return {point.size: point.time_s for point in series.points}


def throughputs_of(series):
    return {point.size: point.throughput for point in series.points}


FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "big-endian utf-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": "GPUs;Time [s]\n1;3723,5\n2;1900\n4;1000,25\n",
    "excel's separator line": "sep=;\ngpus;time (s)\n1;3.723,5\n2;1.900\n4;1.000,25\n",
    "quoted thousands": 'gpus,time (s)\n1,"3,723.5"\n2,"1,900"\n4,"1,000.25"\n',
    "spaced thousands": "gpus;time (s)\n1;3\u202f723,5\n2;1 900\n4;1\xa0000,25\n",
    "title and empty rows": "My runs, März\n,\n\n" + CLEAN.replace("\n2", "\n,\n\n2"),
    "a title like a heading": "GPUs, time and more\n" + CLEAN,
    "windows-1252": ("Größe\n" + CLEAN).encode("cp1252"),
    "capitals, spaces and order": " WALL TIME (S) , # GPUs \n1000.25, 4\n3723.5, 1\n1900, 2\n",
    "units in the heading": "num_gpus,time_ms\n1,3723500\n2,1.9e6\n4,1000250\n",
    "units in a row": "gpus,time\n,ms\n1,3723500\n2,1900000\n4,1000250\n",
    "units in the cells": "gpus,time\n1 GPU,1h 2m 3.5s\n2 GPUs,1900 s\n4 GPUs,16m40.25s\n",
    "clock times": "gpus,Elapsed\n1,01:02:03.5\n2,0-00:31:40\n4,16:40.25\n",
    "derived": "gpus,time (s),speed-up,GPU hours\n1,3723.5,1,1\n2.0,1900,2,1\n4,1000.25,4,1",
    "pandas' index": ",gpus,time (s)\n0,1,3723.5\n1,2,1900\n2,4,1000.25\n",
    "markdown": "| GPUs | Time (s) |\n|---|--:|\n| 1 | 3723.5 |\n| 2 | 1900 |\n| 4 | 1000.25 |\n",
    "coloured": "\x1b[1m| GPUs | Time (s) |\n\x1b[0m|---|---|\n\x1b[32m| 1 | 3723.5 |\x1b[0m\n"
    "| 2 | 1900 |\n| 4 | 1000.25 |\n",
    "aligned": "# gpus   time (s)\n  1  3723.5\n# 3  1.0\n  2  1900\n  4  1000.25\n",
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_every_form_reads_like_the_clean_one(read, content):
    analysis = read(content)
    assert times_of(analysis) == pytest.approx(TIMES)
    assert analysis.excluded.empty


def test_microseconds_in_a_utf8_document_stay_microseconds(read):
    prose = "`--lr 3e-4`, `--bf16`\n\n```sh\nsrun -N2 a.sh\n```\n\nAll on one node.\n\n"
    table = "| GPUs | latency (µs) |\n|---|---|\n| 1 | 900 |\n| 2 | 480 |\n"
    assert times_of(read(prose + table, "a.md")) == pytest.approx({1: 900e-6, 2: 480e-6})


def test_a_workbook_with_a_title_durations_and_two_sheets(tmp_path):
    book = Workbook()
    book.active.title = "Strong scaling"
    for row in [["Results"], [], [None, "Nodes", "Time"], [None, 1, dt.timedelta(hours=26)]]:
        book.active.append(row)
    book.active.append([None, 2, dt.time(13, 30)])
    book.create_sheet("Notes").append(["nothing here"])
    weak = book.create_sheet("Weak scaling")
    for row in [["Nodes", "Time (min)"], [1, 1.234], ["2", "1.5"]]:
        weak.append(row)
    book.save(tmp_path / "runs.xlsx")
    points = analyze(tmp_path / "runs.xlsx").points
    assert list(points.scaling) == ["strong", "strong", "weak", "weak"]
    assert list(points.time_s) == pytest.approx([93600, 48600, 74.04, 90])


@pytest.mark.parametrize(
    ("heading", "role", "detail"),
    [
        ("Number of nodes", "size", "nodes"),
        ("NCPUS", "size", "CPUs"),
        ("MPI ranks", "size", "ranks"),
        ("gpu_num", "size", "GPUs"),
        ("time / s", "time", 1),
        ("Runtime (h)", "time", 3600),
        ("time per step [µs]", "time", 1e-6),
        ("min time (s)", "time", 1),
        ("ms/step", "time", 1e-3),
        ("hours/ns", "time", 3600),
        ("seconds", "time", 1),
        ("Wall time (hh:mm)", "time", 3600),
        ("Performance (ns/day)", "throughput", "ns/day"),
        ("samples_per_second", "throughput", "samples/s"),
        ("Throughput [Tokens/sec]", "throughput", "tokens/s"),
        ("throughput", "throughput", "throughput"),
        ("GFLOP/s", "throughput", "GFLOP/s"),
        ("learning rate", "setting", None),
        ("dropout rate", "setting", None),
        ("cache hit rate", "other", None),
        ("mean_step_sec", "time", 1),
        ("GPUs per node", "per node", "GPUs"),
        ("args.num_gpus", "size", "GPUs"),
        ("time limit", "remark", None),
        ("time std", "remark", None),
        ("core-hours", "remark", None),
    ],
)
def test_headings(heading, role, detail):
    column = classify(0, heading)
    found = column.unit or column.unit_s or (column.rate and column.rate.label)
    assert (column.role, found) == (role, detail)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (CLEAN, {"scaling": None}, "--scaling strong"),
        ('gpus,samples/s\n1,980\n2,"1,234"\n', {}, "line 3: 1,234 .* --decimal comma"),
        ("gpus;samples/s\n1;980\n2;1.234\n", {}, "line 3: 1.234 .* --decimal point"),
        ("gpus;samples/s\n1;9,5\n2;12.5\n", {}, "both decimal points and decimal commas"),
        ("gpus,samples/s\n1,980\n2,1,234\n", {}, "line 3 has more cells"),
        ("gpus,total time,io time\n1,9,1\n", {}, "`total time` and `io time`; .* --column"),
        (CLEAN, {"column": "speed"}, "give one of `time"),
        (CLEAN + "weak\n" + CLEAN, {}, "line 6 starts a second table"),
        ("nodes,samples/s/GPU\n1,5\n", {}, "per gpu, and the sizes are in nodes"),
        ("gpus,score\n1,5\n", {}, "no table found"),
        ("gpus,time\n", {}, "no table found"),
        ("", {}, "no table found"),
        (b"%PDF\0\0\0\xff", {}, "not a text file"),
        (b"PK\3\4 cut short", {"name": "a.xlsx"}, "not a workbook"),
        (CLEAN, {"name": "a.xls"}, "save it as xlsx"),
        ("gpus,time\n1,-4\n2,nan\n", {}, "no usable result"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_remedy(read, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(content, **flags)


@pytest.mark.parametrize(("decimal", "value"), [("comma", 1.234), ("point", 1234)])
def test_the_decimal_flag_settles_a_number(read, decimal, value):
    series = read("gpus;samples/s\n1,024;1,234\n", decimal=decimal).headline
    assert throughputs_of(series) == pytest.approx({1024: value})


def test_flags_and_titles_settle_the_rest(read):
    assert times_of(read("gpus,total time,io time\n1,9,1\n", column="IO Time")) == {1: 1}
    assert read("Weak scaling of X\n" + CLEAN, scaling=None).headline.setup.scaling == "weak"
    assert read("gpus,samples/s\n1,5\n", scaling=None).headline.setup.scaling is None


def test_guesses_are_stated(read):
    caveats = " ".join(read("gpus,time,memory\n1,12:30,5\n1,700,6\n").caveats)
    for guess in ("minutes and seconds", "read as seconds", "differ in `memory`"):
        assert guess in caveats


def test_bad_rows_are_listed(read):
    analysis = read("gpus,time (s),state\n1,8,ok\n2,OOM,\n4,,\n8,60,TIMEOUT\n2.5,1,\nTotal,68,\n")
    assert times_of(analysis) == {1: 8}
    assert dict(analysis.excluded.to_numpy()) == {
        "table.csv:3": "`time (s)` is `OOM`, not a positive number",
        "table.csv:4": "`time (s)` is empty",
        "table.csv:5": "`state` is `TIMEOUT`",
        "table.csv:6": "`gpus` is `2.5`, not a positive whole number",
        "table.csv:7": "sums up other rows",
    }


def test_repeated_sizes_are_repeats_even_when_equal(read):
    points = read("run,gpus,time (s),host\n1,1,10,a\n2,1,10,b\n3,2,5,c\n4,2,6,d\n").points
    assert list(points.repeats) == [2, 2]
    assert points.efficiency_low[1] < 10 / 11 < points.efficiency_high[1]


@pytest.mark.parametrize(
    ("heading", "values", "labels"),
    [
        ("precision", "fp16 fp16 bf16 bf16", ["precision bf16", "precision fp16"]),
        ("model", "Café cafe\u0301 B b.", ["model B", "model Café"]),
        ("library", "gloo gloo nccl nccl", ["library gloo", "library nccl"]),
        ("batch size", "16 16 8 8", ["batch size 8", "batch size 16"]),
        ("cpus", "2 4 4 8", ["cpus per GPU 2", "cpus per GPU 4"]),
        ("cpus_per_gpu", "2 2 4 4", ["2 cores per GPU", "4 cores per GPU"]),
        ("scaling", "weak weak Strong Strong", ["strong scaling", "weak scaling"]),
    ],
)
def test_unlike_rows_never_share_a_series(read, heading, values, labels):
    rows = zip((1, 2, 1, 2), (10, 19, 20, 39), values.split(), strict=True)
    content = f"gpus,samples/s,{heading}\n" + "\n".join(",".join(map(str, row)) for row in rows)
    every = read(content, scaling=None).series
    assert [series.label for series in every] == [f"table, {label}" for label in labels]
    assert all([point.repeats for point in series.points] == [1, 1] for series in every)


def test_columns_that_follow_the_size_do_not_split_it(read):
    series = read("nodes,gpus,cores,batch,tokens/s/GPU\n1,4,32,64,10\n2,8,64,128,9\n").headline
    assert throughputs_of(series) == pytest.approx({4: 40, 8: 72})
    assert [(p.nodes, p.cores) for p in series.points] == [(1, 32), (2, 64)]
    assert series.per_node == 4


def test_merged_labels_and_a_row_of_totals(read):
    analysis = read("model,gpus,time (s)\na,1,8\n,2,4\nb,1,6\n,2,4\nTotal,6,22\n")
    assert list(analysis.points.efficiency) == pytest.approx([1, 1, 1, 0.75])
    assert list(analysis.excluded.reason) == ["sums up other rows"]


def test_one_size_on_different_numbers_of_nodes_is_not_a_repeat(read):
    assert len(read("nodes,gpus,samples/s\n1,4,40\n2,4,30\n2,8,70\n").series) == 2


def test_a_copied_table_counts_once(read, tmp_path):
    read(CLEAN, "a.csv"), read("A title\n" + CLEAN, "b.csv")
    both = analyze(tmp_path / "a.csv", tmp_path / "b.csv", scaling="strong")
    assert list(both.points.repeats) == [1, 1, 1]


def test_oversized_tables_are_refused(read):
    with pytest.raises(InputError, match="limit of 8,192 KiB"):
        read(CLEAN + " " * sheets.MAX_BYTES)
    with pytest.raises(InputError, match="over 100,000 rows"):
        read(CLEAN + "1,1\n" * sheets.MAX_ROWS)


@given(st.floats(1e-3, 1e12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers_come_back(value, marks):
    text = f"{value:,.4f}".translate(str.maketrans(",.", marks))
    decimal = "point" if marks[1] == "." else "comma"
    assert numbers.decimals_shown([text]) == {decimal}
    assert numbers.parse_number(text, decimal) == pytest.approx(value, abs=1e-4)


@given(st.text('0123456789.,:;-e hms\n"', max_size=40))
def test_any_rows_give_points_or_a_message(tmp_path_factory, rows):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text(f"gpus,time\n1,2\n{rows}")
    try:
        assert (analyze(path, scaling="weak").points.time_s > 0).all()
    except InputError as error:
        assert str(error).startswith(str(path))
