"""Tables in the shapes that READMEs, benchmark harnesses and papers give them."""

# ruff: noqa: E501

import pytest

from hpcbench import InputError
from hpcbench.analysis import Budget

WEAK, STRONG = {"scaling": "weak"}, {"scaling": "strong"}


def markdown(*lines):
    """A Markdown table from lines whose cells are separated by semicolons."""
    rows = [f"| {line.replace(';', ' | ')} |" for line in lines]
    return "\n".join([rows[0], "|---" * (lines[0].count(";") + 1) + "|", *rows[1:]]) + "\n"


def figures(analysis):
    (series,) = analysis.series
    return {point.size: point.throughput or point.time_s for point in series.points}


def uses(analysis):
    return {column["heading"]: column["use"] for column in analysis.to_dict()["columns"]}


# fmt: off
SHAPES = {
    "nodes and GPUs per node": (
        markdown("node_num;gpu_num_per_node;batch_size_per_device;samples/s", "1;1;64;100",
                 "1;4;64;340", "1;8;64;400", "2;8;64;780", "4;8;64;1520"),
        WEAK, {1: 100, 4: 340, 8: 400, 16: 780, 32: 1520},
    ),
    "GPUs that are per node": (
        "Nodes,GPUs,img/s\n1,1,10\n1,8,76\n2,8,150\n4,8,290\n", {"gpus_per_node": 8},
        {1: 10, 8: 76, 16: 150, 32: 290},
    ),
    "workers": (
        "mode,workers,threads,wall_sec\nddp,1,1,200\nddp,2,1,105\nddp,4,1,56\nddp,8,1,31\n",
        STRONG, {1: 200, 2: 105, 4: 56, 8: 31},
    ),
    "threads of one task": ("ntasks,cpus-per-task,time\n1,1,90\n1,4,30\n", STRONG, {1: 90, 4: 30}),
    "a run-together rate": (
        markdown("jobid;error_code;runtime[s];nodes;imagespersec_avg", "101;0;110.0;1;11000.0",
                 "102;0;112.0;2;21500.0"),
        {"column": "imagespersec_avg"}, {1: 11000, 2: 21500},
    ),
    "a size called p": ("p,time_s\n1,10.0\n2,10.5\n", WEAK | {"size_column": "p"}, {1: 10, 2: 10.5}),
    "a figure that is a rate": ("gpus,FOM\n1,10\n2,19\n", {"column": "fom=cells/s"}, {1: 10, 2: 19}),
    "a figure with its meaning": (
        "gpus,FOM\n1,900\n2,950\n", WEAK | {"column": "FOM=time (ms)"}, {1: 0.9, 2: 0.95},
    ),
    "a time that is usually a remark": (
        "gpus,CPU time (s)\n1,9\n2,5\n", STRONG | {"column": "CPU time (s)"}, {1: 9, 2: 5},
    ),
    "spaces in comma-separated headings": (
        "Num MPI ranks,Num nodes,cpu time used,cell-updates/cpu_second\n"
        "1,1,1.0e+02,1.0e+08\n4,1,1.1e+02,3.6e+08\n8,2,1.2e+02,6.7e+08\n",
        {}, {1: 1e8, 4: 3.6e8, 8: 6.7e8},
    ),
    "TPS per GPU": (
        markdown("GPUs;TPS/GPU;Memory(GiB)", "8;9000;50.1", "16;8700;48.3"), {},
        {8: 72_000, 16: 139_200},
    ),
    "per GPU, by nodes": (
        markdown("NUM_NODES;tokens/s/GPU", "1;9000", "2;8700"), {"gpus_per_node": 8},
        {1: 72_000, 2: 139_200},
    ),
    "per node, by GPUs": ("nodes,gpus,img/s/node\n1,4,50\n2,8,45\n", {}, {4: 50, 8: 90}),
    "markup": (
        markdown("**GPUs**;Throughput<br>(samples/s)", "`1`;[100](log.txt)", "2;195 ± 3",
                 "4;**380**", "8;_700_ ", "16;1300 (13x)", "32;2500*"),
        {}, {1: 100, 2: 195, 4: 380, 8: 700, 16: 1300, 32: 2500},
    ),
    "far down a page": (
        "# How to run\n\n" + "Time 2 GPUs as follows.\n" * 60 + "\n"
        + markdown("GPUs;ns/day", "1;20.0", "2;36.0") + "\nThat is all.\n", {}, {1: 20, 2: 36},
    ),
    "far down a log": ("step 1 done\n" * 300 + "gpus,ns/day\n1,20\n2,36\n", {}, {1: 20, 2: 36}),
    "a column of configurations": (
        markdown("Configuration;Throughput;Speedup", "1 GPU;~2,000 img/s;1x",
                 "4 GPUs on 1 node;~7,600 img/s;3.8x", "2 nodes x 4 GPUs;~14,000 img/s;7x"),
        {"decimal": "point"}, {1: 2000, 4: 7600, 8: 14_000},
    ),
    "sizes with words": (
        markdown("GPUs;steps/s", "1x H100;1.5", "2xH100;2.6", "4 H100;4.4", "2x8 H100;9"), {},
        {1: 1.5, 2: 2.6, 4: 4.4, 16: 9},
    ),
    "sizes across": ("Nodes,1,2,4,8\nTime (s),400,210,115,70\n", STRONG, {1: 400, 2: 210, 4: 115, 8: 70}),
    "sizes as headings": (
        markdown("Measure;1 GPU;2 GPUs", "Throughput;78.2 jobs/s;141 jobs/s", "Memory;9 GB;8 GB"),
        {}, {1: 78.2, 2: 141},
    ),
    "nodes with GPUs in brackets": ("Nodes (GPUs),time\n1 (4),9\n2 (8),5\n", STRONG, {1: 9, 2: 5}),
    "samples before steps": ("gpus,steps/s,samples/s\n1,10,80\n2,9,144\n", {}, {1: 80, 2: 144}),
    "thousands": ("gpus,k tokens/s\n1,12.5\n2,24\n", {}, {1: 12_500, 2: 24_000}),
    "multiples in cells": ("gpus,tok/s\n1,950k\n2,1.8M\n", {}, {1: 950_000, 2: 1_800_000}),
    "LaTeX": (
        "\\toprule\nGPUs & Time (s) \\\\\n\\midrule\n1 & 90 \\\\\n2 & \\textbf{50} \\\\ \\hline\n",
        STRONG, {1: 90, 2: 50},
    ),
    "a box": ("┏━━━━━━┳━━━━━┓\n┃ GPUs ┃ fps ┃\n┡━━━━━━╇━━━━━┩\n│ 1 │ 9 │\n│ 2 │ 17 │\n", {}, {1: 9, 2: 17}),
    "a time per iteration": ("gpus,time per iter (s)\n1,2\n2,2.1\n", WEAK, {1: 2, 2: 2.1}),
    "a time per 100 steps": ("gpus,time per 100 steps (s)\n1,50\n2,52\n", WEAK, {1: 50, 2: 52}),
    "a time per sample": ("gpus,ms/sample\n1,10\n2,5\n", STRONG, {1: 0.01, 2: 0.005}),
    "days, and a count of one model of GPU": (
        "Number of A100s,Days to train\n8,2\n16,1\n", STRONG, {8: 172_800, 16: 86_400},
    ),
    "nodes times GPUs": ("nodes x gpus,img/s\n1x4,38\n2x4,74\n", {}, {4: 38, 8: 74}),
    "tokens before FLOPs": ("GPU Number,8,16\nTGS,40,39\nTFLOPS,193,191\n", {}, {8: 320, 16: 624}),
    "FLOPs that are a device's": (
        "gpus,TFLOPS\n8,150\n16,140\n", {"column": "TFLOPS=TFLOPS per GPU"}, {8: 1200, 16: 2240},
    ),
    "FLOPs that are the job's": ("gpus,TFLOPS\n8,1200\n16,2240\n", {}, {8: 1200, 16: 2240}),
    "samples and tokens in proportion": (
        "gpus,samples/s,tokens/s\n1,10,5120\n2,19,9728\n", {}, {1: 5120, 2: 9728},
    ),
    "training before evaluation": (
        "gpus,eval/samples_per_second,train/samples_per_second\n1,40,10\n2,79,19\n", {}, {1: 10, 2: 19},
    ),
    "the mean of several times": (
        "nodes,time_min,time_avg,time_max\n1,99,100,102\n2,52,53,54\n", STRONG | {"column": "time_avg"},
        {1: 100, 2: 53},
    ),
    "a heading that comes twice": (
        "nodes,img/s,img/s\n1,10,30\n2,19,50\n", {"column": "img/s #2"}, {1: 30, 2: 50},
    ),
    "a figure per node": ("nodes,per-node-FOM\n2,10\n4,9\n", {"column": "per-node-FOM"}, {2: 20, 4: 36}),
    "emoji and a second figure": (
        markdown("GPUs;Speed", "1;10 img/s 2.9 tflops/gpu", "2;🟢 **19 img/s**"), {}, {1: 10, 2: 19},
    ),
    "sizes in the figures' headings": ("model,img/s (1 GPU),img/s (8 GPUs)\na,10,76\n", {}, {1: 10, 8: 76}),
    "aligned headings of several words": (
        "Num GPUs   Wall time (s)\n1          90\n2          50\n", STRONG, {1: 90, 2: 50},
    ),
}
# fmt: on


@pytest.mark.parametrize(("content", "flags", "expected"), SHAPES.values(), ids=SHAPES)
def test_shapes(read, content, flags, expected):
    analysis = read(content, **flags)
    assert figures(analysis) == pytest.approx(expected)
    assert analysis.excluded.empty
    assert set(analysis.points.repeats) == {1}


@pytest.mark.parametrize("flags", [WEAK, {}], ids=["told", "from the batch"])
def test_a_step_holds_more_work_at_each_size_in_weak_scaling(read, flags):
    analysis = read("GPUs,per-GPU batch,it/s\n1,32,4.0\n2,32,3.9\n4,32,3.8\n8,32,3.6\n", **flags)
    series = analysis.headline
    assert (series.points[-1].efficiency, series.recommended.size) == (pytest.approx(0.9), 8)
    assert series.points[-1].throughput == pytest.approx(3.6)


def test_an_epoch_is_the_same_work_at_every_size(read):
    points = read("gpus,time per epoch (s)\n1,100\n2,55\n", **WEAK).points
    assert points.efficiency[1] == pytest.approx(100 / 110)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("gpus,it/s\n1,4\n2,3.9\n", {}, "it/s alone do not say .* --scaling"),
        ("gpus,global batch,it/s\n1,8,4\n2,16,3.9\n", STRONG, "`global batch` shows weak"),
        ("p,time_s\n1,10\n", {}, "line 1 has `p` and `time_s`: name the size with --size-column"),
        ("p,1,2,4\ntime,9,5,3\n", {}, "`p` and `time`: name the size with --size-column"),
        ("gpus,FOM\n1,10\n", {}, "line 1 has `gpus` and `FOM`: .* with --column"),
        ("gpus,FOM\n1,10\n2,9\n", WEAK | {"column": "FOM"}, "time or a throughput; .*FOM=time"),
        ("gpus,FOM\n1,10\n", {"column": "FOM=good"}, "`good` is not a time or a throughput"),
        ("gpus,time\n1,10\n", {"size_column": "p"}, "--size-column p: give one of"),
        ("nodes,tokens/s/GPU\n1,9\n", {}, "give --gpus-per-node"),
        ("gpus,DDP,DeepSpeed\n1,10,9\n", {}, "name the time or throughput with --column"),
        ("gpus,samples/s,tokens/s\n1,10,50\n2,19,50\n", {}, "choose one with --column"),
        ("gpus,tokens,time (s)\n1,1000,9\n2,2000,10\n", STRONG, "`tokens` shows weak"),
        ("config,ideal\n1x A100,~225 img/s\n2x A100,~400 img/s\n", {}, "line 1 has"),
        ("model,1 GPU,2 GPUs\n" + "a,9 s,5 s\n" * 201, STRONG, "over 200 rows"),
    ],
)
def test_a_refusal_gives_the_way_out(read, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(content, **flags)


@pytest.mark.parametrize(
    "lines",
    [
        ("Model;1 GPU;4 GPUs", "a;9.5 s;3.5", "b;20.5;6.5"),
        ("Shape;Model;1 GPU;4 GPUs;Speedup", "s;a;9.5 s;3.5 (2.7x);2.7x", "s;b;20.5 s;6.5 s;3x"),
        ("Workers;1 GPU;4 GPUs;8 GPUs", "12;9.5s;3.5s;", "24;20.5s;6.5s;"),
        ("model \\ nodes x GPUs;1x1;2x2", "a;9.5 s;3.5", "b;20.5;6.5"),
        ("Time (s);1 node (1 GPU);2 nodes (4 GPUs)", "a;9.5;3.5", "b;20.5;6.5"),
    ],
)
def test_a_row_for_each_series_under_sizes_across(read, lines):
    analysis = read(markdown(*lines), **STRONG)
    times = [{point.size: point.time_s for point in each.points} for each in analysis.series]
    assert times == [{1: 9.5, 4: 3.5}, {1: 20.5, 4: 6.5}]
    assert analysis.excluded.empty


def test_runs_across_the_page_are_read_by_their_average(read):
    analysis = read("GPUs,Run 1 (s),Run 2 (s),Average (s)\n1,100,102,101\n2,52,,52\n", **STRONG)
    assert (figures(analysis), list(analysis.points.repeats)) == ({1: 101, 2: 52}, [1, 1])


def test_the_steps_in_sacct_are_not_repeats_of_their_job(read):
    rows = "7|1|01:00:00", "7.batch|1|01:00:00", "7.0|1|00:00:05", "8|2|00:32:00"
    analysis = read("\n".join(["JobID|NNodes|Elapsed", *rows]), **STRONG)
    assert figures(analysis) == {1: 3600, 2: 1920}


def test_a_column_that_numbers_the_gpus_is_not_the_size(read):
    analysis = read("gpu,world_size,img/s/GPU\n0,1,100\n0,2,95\n1,2,95\n")
    assert figures(analysis) == pytest.approx({1: 100, 2: 190})


def test_times_that_fall_in_weak_scaling_are_explained(read):
    analysis = read("gpus,training time (h)\n1,10\n4,2.8\n", **WEAK)
    assert analysis.headline.choice.chosen is None
    assert any("give --scaling strong" in text for text in analysis.caveats)


def test_cores_per_task_are_not_cores_per_gpu(read):
    content = "nodes,ntasks,cpus-per-task,GPUs,Training Time (s)\n1,1,8,1,600\n1,1,8,2,330\n"
    points = read(content, **STRONG).points
    assert (list(points.cores), list(points.cpus_per_gpu)) == ([8, 8], [None, None])
    points = read(content.replace("1,1,8,2", "1,2,8,2"), **STRONG).points
    assert (list(points.cores), list(points.cpus_per_gpu)) == ([8, 16], [8, 8])


@pytest.mark.parametrize(
    ("heading", "good", "bad"),
    [("error_code", 0, 1), ("ExitCode", "0:0", "0:9"), ("success", 1, 0), ("OOM", "no", "yes")],
)
def test_failed_rows_are_left_out(read, heading, good, bad):
    rows = f"{good};1;400.0", f"{good};2;210.0", f"{bad};4;12.0"
    analysis = read(markdown(f"{heading};nodes;runtime[s]", *rows), **STRONG)
    assert figures(analysis) == {1: 400, 2: 210}
    assert list(analysis.excluded.reason) == [f"`{heading}` is `{bad}`"]


@pytest.mark.parametrize(
    "content",
    [
        "gpus,amp,img/s\n1,no,2000\n4,yes,14000\n8,yes,25000\n",
        markdown("Model Size [Billion Param];Nodes;Tokens/sec", "7;4;80000", "70;64;110000"),
        "gpus,size,img/s\n16,7.5B,900\n64,30B,950\n",
        "gpus,img/s\n1x V100,100\n2x A100,500\n",
        "gpus,knob,img/s\n1,1,10\n2,1,19\n1,2,20\n2,2,39\n",
    ],
)
def test_unlike_rows_form_two_series(read, content):
    assert len(read(content).series) == 2


@pytest.mark.parametrize("values", [("off", "on"), (1, 2)])
def test_a_column_that_varies_and_is_not_understood_is_named(read, values):
    analysis = read("gpus,turbo,img/s\n1,{},2000\n4,{},14000\n".format(*values))
    assert any("`turbo` varies and was not understood" in text for text in analysis.caveats)
    assert analysis.headline.choice.chosen is None


def test_a_growing_problem_is_not_passed_off_as_strong_scaling(read):
    caveats = read("gpus,problem size,time (s)\n1,100,10\n2,200,11\n", **STRONG).caveats
    assert any("`problem size` changes with the size" in text for text in caveats)


def test_every_column_is_accounted_for(read):
    content = "run,model,gpus,global batch,tokens/s/GPU,loss\n1,a,1,8,90,2\n2,a,2,16,85,3\n"
    assert uses(read(content)) == {
        "run": "not used",
        "model": "the same in every row",
        "gpus": "the size, in GPUs",
        "global batch": "follows the size",
        "tokens/s/GPU": "the throughput, in tokens/s per GPU",
        "loss": "not used",
    }


def test_a_rate_that_may_be_per_device_is_pointed_out(read):
    caveats = read("gpus,tokens/s\n8,9000\n16,8700\n").caveats
    assert any("--column 'tokens/s=tokens/s per GPU'" in text for text in caveats)
    analysis = read("gpus,tokens/s\n8,9000\n16,8700\n", column="tokens/s=tokens/s per GPU")
    assert figures(analysis) == pytest.approx({8: 72_000, 16: 139_200})


@pytest.mark.parametrize(
    "content",
    [
        markdown("# GPUs;Throughput (T/s)", "8;80000"),
        "gpus,seq len,samples/s\n8,2000,40\n",
        "gpus,tokens per step,it/s\n8,40000,2\n",
    ],
)
def test_tokens_are_budgeted_wherever_they_are_known(read, content):
    hours = read(content, budget=Budget(tokens="1B")).budget.wall_hours[0]
    assert hours == pytest.approx(1e9 / 80_000 / 3600)


def test_each_table_of_a_document_is_a_series_or_is_listed(read):
    analysis = read(
        "## Set-up\n" + markdown("Name;Value", "GPUs;8")
        + "## Weak scaling\n" + markdown("GPUs;time (s)", "1;10", "2;11")
        + "\n## Strong scaling\n\n" + markdown("GPUs;time (s)", "1;10", "2;6")
        + "## Other\n" + markdown("GPUs;time (s)", "1;3", "2;4")
    )  # fmt: skip
    assert [each.label for each in analysis.series] == [
        "table [Strong scaling], strong scaling",
        "table [Weak scaling], weak scaling",
    ]
    assert list(analysis.excluded.source) == ["table.txt [Other]"]
