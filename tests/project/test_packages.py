"""pyproject.toml lists the packages by hand, since two of them lie outside `hpcbench/`."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_package_goes_into_the_wheel():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([name, *path.parent.relative_to(ROOT / folder).parts])
        for name, folder in setuptools["package-dir"].items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert found == set(setuptools["packages"])
