"""A folder of one JSON file a run, as people's own benchmarks write them."""

import json

import pytest

from hpcbench import InputError
from hpcbench.analysis import analyze


def write(folder, name, **values):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))
    return path


def curves(analysis):
    return [{p.size: p.throughput or p.time_s for p in each.points} for each in analysis.series]


def test_each_file_is_a_row_whether_its_folder_or_itself_is_named(tmp_path):
    files = [
        write(tmp_path, f"job{job}/out.json", num_gpus=gpus, tokens_per_s=rate, loss=[3, 2])
        for job, gpus, rate in [(71, 1, 1000), (72, 2, 1900.5), (73, 8, 7000)]
    ]
    write(tmp_path, "job71/config.json", hidden_size=768)
    for analysis in analyze(tmp_path), analyze(*files):
        assert curves(analysis) == [pytest.approx({1: 1000, 2: 1900.5, 8: 7000})]
        assert analysis.excluded.empty


def test_nested_keys_are_columns_and_flags_name_them(tmp_path):
    for nodes, total, io in [(1, 90, 4), (2, 50, 5)]:
        write(tmp_path, f"{nodes}.json", args={"nodes": nodes}, time={"total": total, "io": io})
    with pytest.raises(InputError, match=r"`time.total` and `time.io`; choose one with --column"):
        analyze(tmp_path, scaling="strong")
    assert curves(analyze(tmp_path, scaling="strong", column="time.total")) == [{1: 90, 2: 50}]


def test_paths_give_sizes_and_series_but_not_repeats(tmp_path):
    for name, rate in [("ddp/1gpu", 10), ("ddp/2gpu", 19), ("fsdp/1gpu", 8), ("fsdp/2gpu", 15)]:
        write(tmp_path, f"{name}_run1.json", img_per_s=rate)
        write(tmp_path, f"{name}_run2.json", img_per_s=rate + 0.001)
    analysis = analyze(tmp_path)
    assert list(analysis.points.throughput) == pytest.approx([10, 19, 8, 15], abs=0.01)
    assert list(analysis.points.repeats) == [2, 2, 2, 2]


def test_a_key_that_a_file_lacks_is_not_taken_from_the_one_before(tmp_path):
    write(tmp_path, "a.json", gpus=1, fps=10, amp=True)
    write(tmp_path, "b.json", gpus=2, fps=12)
    assert len(analyze(tmp_path).series) == 2


def test_files_that_give_no_row_are_listed(tmp_path):
    write(tmp_path, "a.json", gpus=1, fps=10, status="ok")
    write(tmp_path, "b.json", gpus=1, fps=10, status="ok")
    write(tmp_path, "c.json", gpus=2, fps=None, status="ok")
    write(tmp_path, "d.json", gpus=4, fps=99, status="failed")
    write(tmp_path, "e.json", gpus=10**400, fps=float("nan"))
    write(tmp_path, "result_f.json", gpus=8, error="out of memory")
    write(tmp_path, "g.json").write_text('{"gpus": 16, "f')
    analysis = analyze(tmp_path)
    assert curves(analysis) == [{1: 10}]
    reasons = dict(analysis.excluded.to_numpy())
    assert reasons.pop("e.json").endswith("not a positive whole number")
    assert reasons == {
        "b.json": "is a copy of a.json",
        "c.json": "`fps` is empty",
        "d.json": "`status` is `failed`",
        "result_f.json": "has `gpus` and `error`: name the time or throughput with --column",
        "g.json": "damaged: not valid JSON at line 1",
    }


def test_keys_that_are_not_understood_are_named_with_the_flag(tmp_path):
    write(tmp_path, "a.json", p=1, fps=10), write(tmp_path, "b.json", p=2, fps=19)
    with pytest.raises(InputError, match="has `p` and `fps`: name the size with --size-column"):
        analyze(tmp_path)
    assert curves(analyze(tmp_path, size_column="p=GPUs")) == [{1: 10, 2: 19}]


def test_trainers_evaluation_is_no_run(tmp_path):
    speed = {"train_runtime": 12, "train_samples_per_second": 4, "train_steps_per_second": 1}
    write(tmp_path, "2gpu/train_results.json", **speed)
    write(tmp_path, "2gpu/eval_results.json", eval_samples_per_second=40)
    with pytest.raises(InputError, match="--devices N"):
        analyze(tmp_path)
