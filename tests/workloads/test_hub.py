"""The real `datasets` and hub clients, against a stand-in hub on loopback."""

import json
import os
import subprocess
import sys

import datasets
import pytest
import transformers

from hpcbench.workloads.data.cache import DataInfo
from support.hub import serving
from support.models import sentences, tiny_bert, tiny_gpt2
from support.workloads import workload_of

pytestmark = pytest.mark.slow

# The clients read their address when imported, so they get a process of their own.
PREPARE_EACH = """
import json, sys
from pathlib import Path
import datasets, huggingface_hub
from hpcbench.errors import SettingError
from hpcbench.spec.workload import Workload
from hpcbench.workloads.preparation import prepare_workload

datasets.config.USE_PARQUET_EXPORT = False  # that service has a host of its own
outcomes = {}
for case, values in json.load(sys.stdin).items():
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = "offline" in case
    try:
        outcomes[case] = prepare_workload(Workload(**values), Path("cache").absolute()).model_dump()
    except SettingError as error:
        outcomes[case] = str(error)
print(json.dumps(outcomes))
"""


def publish(root):
    for shard in range(3):
        rows = datasets.Dataset.from_dict({"text": sentences(100, shard)})
        rows.to_parquet(root / f"lab/web/data/train-0000{shard}-of-00003.parquet")
    for split, count in (("train", 40), ("validation", 12)):
        rows = {"sentence1": sentences(count), "sentence2": sentences(count, 1)}
        rows |= {"label": [-1] + [1] * (count - 1), "idx": range(count)}
        table = datasets.Dataset.from_dict(rows)
        table = table.cast_column("label", datasets.ClassLabel(names=["different", "same"]))
        table.to_parquet(root / f"lab/glue/mrpc/{split}.parquet")
    files = [{"split": split, "path": f"mrpc/{split}*"} for split in ("train", "validation")]
    card = {"configs": [{"config_name": name, "data_files": files} for name in ("mrpc", "rte")]}
    (root / "lab/glue/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    for name in ("random", "sharded"):
        folder = tiny_gpt2(root / "lab").rename(root / "lab" / name)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(folder, max_shard_size="100KB" if name == "sharded" else "1GB")


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """What came of preparing each case, and the files that the hub was asked for."""
    folder = tmp_path_factory.mktemp("hub")
    publish(folder)
    gpt2, bert = tiny_gpt2(folder), tiny_bert(folder)
    pairs = {"task": "classification", "evaluate": True}
    cases = {
        "streamed": workload_of("lab/random", "lab/web", {"documents": 150}),
        "pairs": workload_of(bert, "lab/glue", {"subset": "mrpc"}, **pairs),
        "weights": workload_of("lab/sharded", weights="pretrained"),
        "no subset": workload_of(bert, "lab/glue", **pairs),
        "wrong subset": workload_of(bert, "lab/glue", {"subset": "mprc"}, **pairs),
        "wrong split": workload_of(gpt2, "lab/web", {"split": "trian"}),
        "bare name": workload_of(gpt2, "openwebtext"),
        "no such data": workload_of(gpt2, "lab/none"),
        "no such model": workload_of("lab/none"),
        "gated model": workload_of("lab/gated"),
        "gated data": workload_of(gpt2, "lab/gated"),
        "offline model": workload_of("lab/other"),
        "offline data": workload_of(gpt2, "lab/other"),
    }
    with serving(folder) as (address, read):
        settings = {"HF_ENDPOINT": address, "HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        inherited = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        done = subprocess.run(
            [sys.executable, "-c", PREPARE_EACH],
            input=json.dumps({case: one.model_dump(mode="json") for case, one in cases.items()}),
            env=inherited | settings | {"no_proxy": "127.0.0.1"},
            cwd=tmp_path_factory.mktemp("login"),
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), read


def test_only_the_documents_asked_for_are_streamed(hub):
    outcomes, read = hub
    assert DataInfo.load(outcomes["streamed"]["data"]).documents == 150
    assert "train-00001-of-00003.parquet" in read
    assert "train-00002-of-00003.parquet" not in read


def test_random_weights_download_none(hub):
    assert "model.safetensors" not in hub[1]


def test_sharded_weights_become_real_files(hub):
    folder = hub[0]["weights"]["model"]
    assert not any(entry.is_symlink() for entry in os.scandir(folder))
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]


def test_declared_labels_and_the_validation_split_are_used(hub):
    info = DataInfo.load(hub[0]["pairs"]["data"])
    assert info.columns == {"text": "sentence1", "pair": "sentence2", "label": "label"}
    assert (info.labels, info.samples, info.eval_samples) == (["0", "1"], 39, 11)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("no subset", "data.subset: lab/glue has several subsets; use one of mrpc, rte"),
        ("wrong subset", "data.subset: lab/glue has no subset mprc; did you mean mrpc?"),
        ("wrong split", "data.split: lab/web has no split trian; did you mean train?"),
        ("bare name", "write Skylion007/openwebtext"),
        ("no such data", "data.source: lab/none is neither a local path nor on the hub"),
        ("no such model", "model: lab/none is neither a local path nor on the hub"),
        ("gated model", "model: lab/gated is gated"),
        ("gated data", "data.source: lab/gated is gated"),
        ("offline model", "model: lab/other is not downloaded yet, and HF_HUB_OFFLINE is set"),
        ("offline data", "source: lab/other is not downloaded yet, and HF_HUB_OFFLINE is set"),
    ],
)
def test_failures_say_what_to_do(hub, case, message):
    assert message in hub[0][case]
