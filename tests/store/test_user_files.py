"""Only what is still as hpcbench wrote it is replaced or deleted."""

import random
import shutil
from pathlib import Path

import pytest

from hpcbench.store import user_files


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def publish(version, names=("a.tex", "b.csv")):
    files = {name: f"{name} {version}".encode() for name in names}
    return user_files.write_with_folder(Path("r.pdf"), f"pdf {version}".encode(), files)


def visible():
    paths = (path for path in Path().rglob("*") if path.is_file() and "/." not in f"/{path}")
    return {str(path): path.read_text() for path in paths}


def test_unedited_files_are_replaced_and_deleted_in_silence(caplog):
    publish(1)
    assert publish(2, ["a.tex"]) == Path("r.pdf")
    assert visible() == {"r.pdf": "pdf 2", "r-files/a.tex": "a.tex 2"} and not caplog.text


def test_an_edited_file_is_kept_until_the_user_removes_it(caplog):
    publish(1)
    Path("r-files/a.tex").write_text("mine")
    publish(2)
    publish(3)
    assert visible() == {
        "r.pdf": "pdf 3",
        "r-files/a.tex": "mine",
        "r-files/a.new.tex": "a.tex 3",
        "r-files/b.csv": "b.csv 3",
    }
    assert "r-files/a.tex was edited" in caplog.text and "is r-files/a.new.tex" in caplog.text
    Path("r-files/a.tex").unlink()
    publish(4, ["a.tex"])
    assert visible() == {"r.pdf": "pdf 4", "r-files/a.tex": "a.tex 4"}


def test_a_release_that_kept_no_digests_has_its_files_left_whole(caplog):
    Path("r-files").mkdir()
    old = {"r.pdf": "written-by-hpcbench", "r-files/a.tex": "old", "r-files/c.tex": "old"}
    for name, text in old.items():
        Path(name).write_text(text)
    Path("r-files/.hpcbench.json").write_text('{"files": ["a.tex", "c.tex"]}')
    assert publish(1, ["a.tex"]) == publish(2, ["a.tex"]) == Path("r.new.pdf")
    assert visible() == old | {"r.new.pdf": "pdf 2", "r.new-files/a.tex": "a.tex 2"}
    assert "the new version is r.new.pdf" in caplog.text


def test_the_document_is_still_ours_without_its_folder():
    publish(1)
    shutil.rmtree("r-files")
    assert publish(2) == Path("r.pdf")


@pytest.mark.parametrize("kind", ["link", "dangling link", "folder", "read-only"])
def test_what_hpcbench_never_leaves_is_the_users(kind):
    path = user_files.write(Path("t.yaml"), b"1")
    if kind == "read-only":
        path.chmod(0o444)
    elif kind == "folder":
        path.unlink()
        path.mkdir()
    else:
        path.rename("moved")
        path.symlink_to("moved" if kind == "link" else "nowhere")
    before = path.lstat()
    assert user_files.write(path, b"2") == Path("t.new.yaml")
    assert path.lstat().st_ino == before.st_ino


def test_a_replaced_file_is_no_more_readable_than_before():
    path = user_files.write(Path("t.yaml"), b"1")
    path.chmod(0o600)
    assert user_files.write(path, b"2").stat().st_mode & 0o777 == 0o600


def test_no_order_of_edits_and_commands_loses_an_edit():
    rng, edits = random.Random(0), {}
    for version in range(150):
        names = rng.sample(["a.tex", "b.csv", "c.md"], rng.randint(1, 3))
        pdf = publish(version, names)
        now = visible()
        assert edits.items() <= now.items() and now[str(pdf)] == f"pdf {version}"
        assert {f"{name} {version}" for name in names} <= set(now.values())
        name = rng.choice(sorted(now))
        if rng.random() < 0.3:
            edits[name] = f"mine {version}"
            Path(name).write_text(edits[name])
        else:
            edits.pop(name, None)
            Path(name).unlink()
