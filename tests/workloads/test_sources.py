import gzip
import json
from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.spec.workload import Data
from hpcbench.workloads.corpus import packed
from hpcbench.workloads.data.documents import sampled
from hpcbench.workloads.data.sources import open_source
from support.models import sentences, table_file, tiny_bert, tiny_gpt2
from support.workloads import batch_of, refusal, task_of, texts_of

pytestmark = pytest.mark.slow

TEXTS = sentences(30)
LABELS = [number % 3 for number in range(30)]
ROWS = [{"text": "café, noir", "label": "1"}, {"text": "NA", "label": "0"}] * 2
CSV = "text,label\n" + '"café, noir",1\nNA,0\n' * 2
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def classify(tmp_path):
    bert = tiny_bert(tmp_path)
    return lambda source, then=task_of, **data: then(bert, source, data, task="classification")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "saved", "a [1]*.CSV"])
def test_every_format_gives_the_same_samples(classify, tmp_path, name):
    path, table = tmp_path / name, datasets.Dataset.from_dict({"text": TEXTS, "label": LABELS})
    if name == "saved":
        table.save_to_disk(path)
    elif name.endswith("parquet"):
        table.to_parquet(path)
    else:
        table_file(path, text=TEXTS, label=LABELS)
    batch = batch_of(classify(path))
    assert (texts_of(batch["input_ids"]), batch["labels"].tolist()) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-16")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv", ("text;label\n" + "café, noir;1\nNA;0\n" * 2).encode()),
        ("a.tsv", ("text\tlabel\n" + "café, noir\t1\nNA\t0\n" * 2).encode()),
        ("a.csv", f"Reviews, exported\n\n{CSV}\n\n".encode()),
        ("a.csv", f"Reviews,\n,\n{CSV}".encode()),
        ("a.csv", ("text, label\n" + ' "café, noir", 1\nNA, 0\n' * 2).encode()),
        ("a.csv.gz", gzip.compress(CSV.encode())),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=1).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    source, _ = open_source(Data(source=str(tmp_path / name)), evaluate=False)
    assert list(source.rows) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("shift", range(3))
def test_a_long_file_keeps_its_encoding_wherever_its_start_is_cut(tmp_path, encoding, shift):
    lines = ["a" * (1 + shift), *["Der Käse für 3 € war übrigens schön"] * 3000]
    lines[2500:2600] = ["€€€€€ für Öl"] * 100
    (tmp_path / "a.txt").write_text("\n".join(lines), encoding)
    source, _ = open_source(Data(source=str(tmp_path / "a.txt")), evaluate=False)
    assert [row["text"] for row in source.rows] == lines


def test_commas_in_a_single_column_are_text(tmp_path):
    (tmp_path / "a.csv").write_text("text\none, two\nthree, four\nfive, six\n")
    source, _ = open_source(Data(source=str(tmp_path / "a.csv")), evaluate=False)
    assert [row["text"] for row in source.rows] == ["one, two", "three, four", "five, six"]


def test_a_folder_is_split_by_its_files_names(tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    (folder / "README.md").write_text("About these files")
    for name, count in {"train-0": 20, "train-1": 10, "dev": 7, "test": 5}.items():
        table_file(folder / f"{name}.jsonl", text=sentences(count))
    info = task_of(tiny_gpt2(tmp_path), folder, {"layout": "padded"}, evaluate=True).info
    assert (info.samples, info.eval_samples) == (30, 7)


def test_held_out_documents_are_not_trained_on(tmp_path):
    path = table_file(tmp_path / "a.csv", text=TEXTS)
    task = task_of(tiny_gpt2(tmp_path), path, {"layout": "padded"}, evaluate=True)
    train, held = (batch_of(task, dataset=part) for part in (task.dataset(), task.eval_dataset()))
    assert len(held["input_ids"]) == 3
    assert sorted(texts_of(train["input_ids"]) + texts_of(held["input_ids"])) == sorted(TEXTS)


def test_a_sample_follows_the_seed(tmp_path):
    path, gpt2 = table_file(tmp_path / "a.csv", text=TEXTS), tiny_gpt2(tmp_path)
    tasks = (task_of(gpt2, path, {"sample": 5, "layout": "padded"}, seed=seed) for seed in (1, 2))
    first, second = (texts_of(batch_of(task)["input_ids"]) for task in tasks)
    assert (first, second) == (sampled(TEXTS, 5, seed=1), sampled(TEXTS, 5, seed=2))
    assert first != second


def test_a_sample_favours_no_document():
    drawn = Counter(item for seed in range(2000) for item in sampled(range(10), 3, seed))
    assert all(520 < drawn[item] < 680 for item in range(10))


@given(st.lists(st.lists(st.lists(st.integers(0, 99)))), st.integers(1, 9))
def test_packing_keeps_every_token_in_order_but_the_remainder(chunks, length):
    tokens = [token for chunk in chunks for document in chunk for token in document]
    made = packed(({"input_ids": chunk} for chunk in chunks), length)
    rows = [row.tolist() for chunk in made for row in chunk["input_ids"]]
    assert rows == [tokens[at : at + length] for at in range(0, len(tokens) - length + 1, length)]


def test_columns_and_labels_can_be_given(classify, tmp_path):
    rows = {"review": [{"body": text} for text in TEXTS], "id": range(30)}
    path = table_file(tmp_path / "a.jsonl", **rows, Stars=["good", "bad", "good"] * 10)
    task = classify(path, text_column="review.body", label_column="stars", labels="good ok bad")
    assert batch_of(task, 3)["labels"].tolist() == [0, 2, 0]
    assert task.model().num_labels == 3


def test_numbers_as_labels_keep_their_order(classify, tmp_path):
    path = table_file(tmp_path / "a.csv", text=TEXTS, label=["10", "2.0", " 1"] * 10)
    assert classify(path).info.labels == ["1", "2", "10"]


@pytest.mark.parametrize(
    ("name", "content", "data", "message"),
    [
        ("a.csv", "text,label\nba,1\n", {"text_column": "txt"}, "no column txt; did you mean text"),
        ("a.csv", "a,b,label\nba,be,1\n", {}, "text_column: no column is clearly the text"),
        ("a.txt", "ba be\n", {}, "label_column: no column is clearly the label"),
        ("a.csv", "text,label\nba,1\nbe,1\n", {}, "all have the same label"),
        ("a.csv", "text,label\nba,0.5\nbe,1.5\n", {}, "do not look like classes"),
        ("a.csv", "text,label\nba,1\nbe,5\n", {"labels": 5}, "label 5, which is not among 0, 1"),
        ("a.csv", "text,label\n,1\n", {}, "has no row with text and label"),
        ("a.csv", "text,label\nba,1\nbe,0\nbi, bo,1\n", {}, "line 4"),
        ("a.csv", "text,label\nbi, bo,1\nba,1\nbe,0\n", {}, "line 2"),
        ("a.csv", "text,text,label\nba,be,1\n", {}, "two columns named text"),
        ("a.jsonl", '{"text": ["ba"], "label": 1}\n', {}, "holds no plain text in column text"),
        ("a.jsonl", '{"text": "ba", "label": 1}\n{"text": \n', {}, "a.jsonl:2: not JSON"),
        ("a.parquet", "text", {}, "cannot load"),
        ("a.csv", "", {}, "is empty"),
        ("a.txt", "ba\0\0\0be", {}, "is not a text file"),
        ("a.xlsx", "PK", {}, "convert it"),
    ],
)
def test_unusable_data_is_refused(classify, tmp_path, name, content, data, message):
    (tmp_path / name).write_text(content)
    assert message in classify(tmp_path / name, then=refusal, **data)


def test_too_little_text_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("ba be\n")
    assert "too little text" in refusal(tiny_gpt2(tmp_path), tmp_path / "a.txt")
