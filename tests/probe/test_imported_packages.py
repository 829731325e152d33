"""The packages that a result names are those that the program imported."""

import json
import subprocess
import sys
from importlib.metadata import version

SCRIPT = """
import json, sys, types, helper
sys.modules["transformers"] = types.SimpleNamespace(__version__="5")  # as if it were preloaded
from hpcbench.probe.sensors.environment import versions
def never_called():
    import transformers, pandas
print(json.dumps(versions(None)))
"""


def test_only_what_the_programs_own_files_import_and_load_is_named(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("import csv\nfrom pydantic import BaseModel\nimport typer")
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, check=True)
    found = json.loads(done.stdout)
    assert found.keys() == {"hpcbench", "python", "pydantic", "typer"}
    assert found["pydantic"] == version("pydantic")
