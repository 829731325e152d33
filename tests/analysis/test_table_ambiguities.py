"""Tables that can be read in two ways: what settles them, and what the message says if not."""

import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcbench import InputError
from hpcbench.analysis import Budget, analyze


def markdown(*lines):
    rows = [f"| {line.replace(';', ' | ')} |" for line in lines]
    return "\n".join([rows[0], "|---" * (lines[0].count(";") + 1) + "|", *rows[1:]]) + "\n\n"


def curves(analysis):
    return [{p.size: p.throughput or p.time_s for p in each.points} for each in analysis.series]


@pytest.mark.parametrize(
    "heading",
    [
        "write speed (GB/s)",
        "bus bandwidth",
        "disk throughput",
        "data loading (samples/s)",
        "clock speed",
        "Performance",
        "requests/s",
    ],
)
def test_a_speed_that_may_not_be_the_jobs_does_not_beat_the_time(read, heading):
    content = f"gpus,elapsed (s),{heading}\n1,600,10\n4,400,39\n"
    message = re.escape(f"`elapsed (s)` and `{heading}`; choose one with --column")
    with pytest.raises(InputError, match=message):
        read(content, scaling="strong")
    assert curves(read(content, scaling="strong", column="elapsed (s)")) == [{1: 600, 4: 400}]


@pytest.mark.parametrize("heading", ["dropout rate", "cache hit rate", "masking_rate"])
def test_not_every_rate_is_a_throughput(read, heading):
    content = f"gpus,{heading},time (s)\n1,0.1,600\n4,0.1,400\n"
    assert curves(read(content, scaling="strong")) == [{1: 600, 4: 400}]
    with pytest.raises(InputError, match="name the time or throughput with --column"):
        read(f"gpus,{heading}\n1,0.1\n4,0.1\n")


@pytest.mark.parametrize("heading", ["img/s", "Throughput", "Speed (tokens/s)", "ns/day"])
def test_the_jobs_own_throughput_beats_a_time_and_a_disks_speed(read, heading):
    content = f"gpus,time (s),read (MB/s),{heading}\n1,600,7,10\n4,400,8,39\n"
    assert curves(read(content)) == [{1: 10, 4: 39}]


@pytest.mark.parametrize(
    ("content", "readings"),
    [
        ("gpus,score\n1,10\n2,19\n", [{1: 10, 2: 19}, {1: 10, 2: 19}]),
        ("model,1 GPU,2 GPUs\na,10,19\n", [{1: 10, 2: 19}, {1: 10, 2: 19}]),
        ("gpus,TFLOP/s\n2,150\n4,140\n", [{2: 300, 4: 560}, {2: 150, 4: 140}]),
        ("nodes,gpus,img/s\n1,2,10\n1,4,19\n2,4,36\n", [{4: 19}, {2: 10, 4: 19, 8: 36}]),
    ],
)
def test_each_flag_that_a_refusal_offers_reads_the_table(read, content, readings):
    flags = {"scaling": "strong"} | ({"column": "score"} if "score" in content else {})
    with pytest.raises(InputError) as refusal:
        read(content, **flags)
    offers = re.findall(r"--(?:size-)?column '.+?'", str(refusal.value))
    for offer, expected in zip(offers, readings, strict=True):
        flag, value = shlex.split(offer)
        assert expected in curves(read(content, **flags | {flag[2:].replace("-", "_"): value}))


@pytest.mark.parametrize(
    ("heading", "labels"),
    [
        ("Configuration", "1 node;2 nodes;4 nodes"),
        ("Config", "single node;2 nodes, DDP;4 nodes, DDP"),
        ("Parallelism", "tp2 x dp2;tp2 x dp4;tp4 x dp4"),
        ("Strategy", "DP=4;DP=8;DP=16"),
        ("Hardware", "4x A100;8x A100;16x A100"),
        ("Case", "1x4;2x4;4x4"),
        ("Model", "gpt2_bs8_4gpu;gpt2_bs8_8gpu;gpt2_bs8_16gpu"),
        ("Name", "llama3-n1;llama3-n2;llama3-n4"),
        ("TP", "4;8;16"),
    ],
)
def test_a_label_that_restates_the_size_splits_nothing(read, heading, labels):
    rows = map(";".join, zip(labels.split(";"), ["1;4;40", "2;8;78", "4;16;150"], strict=True))
    analysis = read(markdown(f"{heading};nodes;gpus;img/s", *rows))
    assert curves(analysis) == [{4: 40, 8: 78, 16: 150}]
    assert not any(f"`{heading}`" in caveat for caveat in analysis.caveats)


@pytest.mark.parametrize(
    "labels",
    [
        "tp2 x dp4;tp2 x dp8;tp4 x dp2;tp4 x dp4",
        "DDP, 8 GPUs;DDP, 16 GPUs;FSDP, 8 GPUs;FSDP, 16 GPUs",
        "ZeRO-2 n8;ZeRO-2 n16;ZeRO-3 n8;ZeRO-3 n16",
    ],
)
def test_what_a_label_says_besides_the_size_still_splits(read, labels):
    rows = map(";".join, zip(labels.split(";"), ["8;80", "16;150", "8;60", "16;110"], strict=True))
    found = curves(read(markdown("Config;gpus;img/s", *rows)))
    assert found == [{8: 80, 16: 150}, {8: 60, 16: 110}]


@pytest.mark.parametrize(
    ("heading", "small", "large"),
    [
        ("precision", "fp16", "fp32"),
        ("model", "GPT 16B", "GPT 32B"),
        ("layers", 16, 32),
        ("model", "net v16", "net v32"),
    ],
)
def test_a_setting_that_happens_to_equal_the_size_still_splits(read, heading, small, large):
    assert len(read(f"{heading},gpus,img/s\n{small},16,80\n{large},32,150\n").series) == 2


def test_one_table_settles_the_decimal_mark_for_its_document(read):
    grouped = "## A\n" + markdown("GPUs;tokens/s", "1;9,100", "2;17,800")
    with pytest.raises(InputError, match="--decimal point"):
        read(grouped)
    points = "## B\n" + markdown("GPUs;img/s;Memory", "1;90;7.5 GB (9%)", "2;170;7.25 GB (9%)")
    assert curves(read(grouped + points))[0] == {1: 9100, 2: 17_800}
    commas = points.replace(".", ",")
    assert curves(read(grouped + commas))[0] == pytest.approx({1: 9.1, 2: 17.8})
    assert curves(read(grouped + points, column="tokens/s")) == [{1: 9100, 2: 17_800}]


def test_flags_name_columns_by_position(read):
    content = "My runs, in March\n,x,y\n1,7,900\n2,7,500\n"
    analysis = read(content, scaling="strong", size_column="1=nodes", column="3=time (ms)")
    assert (curves(analysis), analysis.headline.setup.unit) == ([{1: 0.9, 2: 0.5}], "nodes")
    with pytest.raises(InputError, match=r"--column 7: give one of .* or its position"):
        read("gpus,img/s\n1,5\n", column="7")


@pytest.mark.parametrize("flags", [{}, {"size_column": "1"}])
@pytest.mark.parametrize("label", ["A100 x{}", "RTX 4090 × {}", "H100-80GB*{}", "GPUx{}"])
def test_a_count_may_follow_the_device_in_a_column_without_a_heading(read, label, flags):
    analysis = read(markdown(";img/s", f"{label.format(1)};10", f"{label.format(4)};36"), **flags)
    assert (curves(analysis), analysis.headline.setup.unit) == ([{1: 10, 4: 36}], "GPUs")


def test_a_named_column_needs_no_device_beside_its_counts(read):
    content = markdown(";img/s", "adapter x1;10", "adapter x4;36")
    assert curves(read(content, size_column="1=GPUs")) == [{1: 10, 4: 36}]


def test_a_first_row_without_numbers_is_no_row_of_units(read):
    analysis = read(markdown("GPUs;img/s", "n/a;failed", "1;10", "2;19"))
    assert (curves(analysis), len(analysis.excluded)) == ([{1: 10, 2: 19}], 1)


def test_labels_without_a_heading_are_not_taken_for_repeats(read):
    content = ",gpus,img/s\nddp,1,10\nddp,2,19\nfsdp,1,8\nfsdp,2,15\n"
    assert curves(read(content)) == [{1: 10, 2: 19}, {1: 8, 2: 15}]


@pytest.mark.parametrize(
    "content", ["nodes,gpus,tokens/s\n1,4,1000\n3,4,2700\n", "nodes,tokens/s\n1,1000\n3,2700\n"]
)
def test_sizes_in_nodes_give_gpu_hours_once_a_node_is_known(read, content):
    budget = Budget(tokens=2700 * 3600, margin=0)
    analysis = read(content, gpus_per_node=4, unit="gpu-hours", budget=budget)
    assert analysis.budget.gpu_hours[1] == pytest.approx(12, rel=0.01)


def test_fewer_gpus_than_nodes_are_each_nodes(read):
    assert curves(read("nodes,gpus,img/s\n1,2,10\n4,2,36\n")) == [{2: 10, 8: 36}]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 999), min_size=3, max_size=3))
def test_the_figures_never_decide_what_a_column_is(tmp_path_factory, figures):
    rows = "".join(f"{size},{figure}\n" for size, figure in zip((1, 2, 4), figures, strict=True))
    (path := tmp_path_factory.getbasetemp() / "score.csv").write_text(f"gpus,score\n{rows}")
    with pytest.raises(InputError, match="may be a time or a throughput"):
        analyze(path, scaling="strong", column="score")
