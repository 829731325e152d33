"""A program's commit, from a real repository."""

import subprocess

from hpcbench.store.revision import revision_of


def git(folder, *words):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@localhost", *words]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def test_a_commit_is_given_only_for_tracked_code_and_says_if_it_was_changed(tmp_path):
    script, module = tmp_path / "train [1].py", tmp_path / "model.py"
    script.write_text("import model\n")
    assert revision_of([str(script)]) is None
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "-m", "Start")
    assert revision_of([str(script)]) is None
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-m", "Add the script")
    module.write_text("")
    script.touch()
    index = (tmp_path / ".git" / "index").read_bytes()
    clean = revision_of([str(script)])
    assert (clean.commit, clean.dirty) == (git(tmp_path, "rev-parse", "HEAD").strip(), False)
    assert (tmp_path / ".git" / "index").read_bytes() == index
    assert revision_of([str(script), str(module)]).dirty
    script.write_text("")
    assert revision_of([str(script)]).dirty
