"""Random operations on files, with what each gave: `file_operations.py SEED...`.

Each seed works in the folder of its name. It needs only the standard library.
"""

import glob
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ("a", "b", "log.txt", "checkpoint-1")


def some_path(chance):
    return "/".join(chance.choices(NAMES, k=chance.choice([1, 1, 2, 2, 3])))


def fill(folder, seed):
    """The files that are there before."""
    chance = random.Random(-seed)
    folder.mkdir(parents=True)
    for _ in range(12):
        path = folder / some_path(chance)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if chance.random() < 0.15:
                path.symlink_to(chance.choice(NAMES))
            else:
                path.write_text(f"before {chance.random()}")
        except OSError:
            continue


def write(path, mode, text):
    with open(path, mode) as file:  # noqa: PTH123
        file.write(text)
        return file.name


def tree(top):
    found = []
    for parent, folders, files in os.walk(top):
        for path in (Path(parent, name) for name in folders + files):
            if path.is_symlink():
                found.append((str(path), "->", os.readlink(path)))  # noqa: PTH115
            else:
                found.append((str(path), path.is_dir() or path.read_text()))
    return sorted(found)


def inside(folder, path):
    before = Path.cwd()
    os.chdir(folder)
    try:
        return os.path.relpath(Path.cwd(), before), write(path, "a", "inside"), tree(".")
    finally:
        os.chdir(before)


def operations(a, b, text):
    return {
        "rewrite": lambda: write(a, "w", text),
        "append": lambda: write(a, "a", text),
        "update": lambda: write(a, "r+", text[:3]),
        "create": lambda: write(a, "x", text),
        "pathlib": lambda: Path(a).write_text(text),
        "read": lambda: Path(a).read_text(),
        "touch": lambda: Path(a).touch(),
        "truncate": lambda: os.truncate(a, 4),
        "mkdir": lambda: Path(a).mkdir(parents=True, exist_ok=True),
        "remove": lambda: Path(a).unlink(),
        "rmdir": lambda: Path(a).rmdir(),
        "rmtree": lambda: shutil.rmtree(a),
        "replace": lambda: str(Path(a).replace(b)),
        "copy": lambda: shutil.copy2(a, b),
        "symlink": lambda: Path(a).symlink_to(b.split("/")[0]),
        "size": lambda: Path(a).is_file() and Path(a).stat().st_size,
        "list": lambda: sorted(os.listdir(a)),  # noqa: PTH208
        "glob": lambda: (sorted(glob.glob("*/*")), sorted(map(str, Path().glob("*/*")))),  # noqa: PTH207
        "resolve": lambda: os.path.relpath(os.path.realpath(a)),
        "chdir": lambda: inside(a, b),
    }


def main(seeds):
    top = Path.cwd()
    for seed in seeds:
        os.chdir(top / seed)
        chance = random.Random(int(seed))
        for _ in range(60):
            a, b = some_path(chance), some_path(chance)
            name, operation = chance.choice([*operations(a, b, str(chance.random())).items()])
            try:
                outcome = operation()
            except (OSError, RuntimeError):
                outcome = "failed"
            print(seed, name, a, b, outcome)
        print(seed, tree("."))


if __name__ == "__main__":
    main(sys.argv[1:])
