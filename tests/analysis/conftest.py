import pytest

from hpcbench.analysis import analyze


@pytest.fixture
def read(tmp_path):
    """Analyses a table that is given as text."""

    def read(content, **flags):
        (path := tmp_path / "table.txt").write_text(content)
        return analyze(path, **flags)

    return read
