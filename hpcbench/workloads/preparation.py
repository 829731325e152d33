"""Making a workload's model files and samples once, for jobs that run offline.

What is already prepared is found without torch, transformers, datasets or the network.
"""

from pathlib import Path

from hpcbench.spec.workload import Workload
from hpcbench.store.job import Prepared
from hpcbench.workloads.compatibility import check_settings
from hpcbench.workloads.data import local_files
from hpcbench.workloads.data.cache import DataInfo, content_key, ensure, fingerprint, is_whole
from hpcbench.workloads.tasks import load_task


def prepare_workload(workload: Workload, cache: Path, *, progress: bool = False) -> Prepared:
    """The workload's files in `cache`, made if need be. Raises `SettingError` if it cannot run."""
    if not workload.built_in:
        return Prepared()
    check_settings(workload)
    config = model = cache / "models" / config_key(workload)
    if workload.weights == "pretrained":
        path = local_files.local_path("workload.model", workload.model)
        weights = path and fingerprint(local_files.weight_files(path))
        model = config.with_name(content_key(config.name, weights))
    data = cache / "data" / _data_key(workload)
    lora = workload.lora and workload.lora.model_dump(mode="json")
    checks = content_key(config.name, data.name, lora, workload.activation_checkpointing)
    checked = cache / "checked" / checks
    if not (checked.exists() and is_whole(model) and is_whole(data)):
        from hpcbench.workloads import corpus
        from hpcbench.workloads.models import architecture, pretrained

        # Cheapest first, so that a mistake is found before a long download.
        with pretrained.quiet(progress=progress):
            prepare_config(workload, cache, trace=bool(workload.config))
            ensure(data, lambda draft: corpus.write_data(workload, config, draft, progress))
            architecture.check_vocabulary(workload, config, DataInfo.load(data).vocabulary)
            ensure(model, lambda draft: pretrained.write_checkpoint(workload, config, draft))
        checked.parent.mkdir(exist_ok=True)
        checked.touch()
    return Prepared(model=str(model), data=str(data))


def prepare_config(workload: Workload, cache: Path, *, trace: bool = False) -> Path:
    """The folder of the model's config, once `check_model` has accepted it."""
    from hpcbench.workloads.models import architecture

    config = cache / "models" / config_key(workload)
    ensure(config, lambda draft: architecture.write_config(workload, draft))
    architecture.check_model(workload, config, trace=trace)
    return config


def sample_count(prepared: Prepared) -> int:
    """The samples in one epoch of prepared data."""
    return DataInfo.load(str(prepared.data)).samples


def config_key(workload: Workload) -> str:
    """The cache key of the model's config."""
    source: object = workload.model
    if path := local_files.local_path("workload.model", workload.model):
        source = fingerprint([local_files.config_file(path)])
    return content_key(source, workload.config)


def _data_key(workload: Workload) -> str:
    data = workload.data
    settings = data.model_dump(mode="json") | {"layout": load_task(workload, Prepared()).layout}
    if data.source == "synthetic":
        settings["model"] = config_key(workload)
    else:
        if path := local_files.local_path("workload.data.source", data.source):
            files = local_files.data_files(path)
            names = [str(file.relative_to(path)) for file in files]
            settings["source"] = [names, fingerprint(files)]
        key = "workload.tokenizer" if workload.tokenizer else "workload.model"
        name = workload.tokenizer or workload.model
        path = local_files.local_path(key, name)
        settings["tokenizer"] = fingerprint(local_files.tokenizer_files(path)) if path else name
    used = workload.model_dump(include={"task", "seq_len", "target_len", "evaluate"})
    drawn = data.source == "synthetic" or data.sample or workload.evaluate
    return content_key(settings, used, workload.seed if drawn else None)
