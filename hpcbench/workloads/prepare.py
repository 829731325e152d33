"""`hpcbench prepare`: download and tokenize once, so that jobs can run offline."""

import os

from hpcbench.spec import Spec
from hpcbench.spec.grid import expand, variant
from hpcbench.spec.loading import as_spec
from hpcbench.spec.run import vary_key
from hpcbench.store.job import Prepared
from hpcbench.workloads.preparation import prepare_workload


def prepare(spec: Spec | str | os.PathLike[str], *, progress: bool = False) -> list[Prepared]:
    """Download and tokenize what the spec's runs need, and return the folders that hold it."""
    spec = as_spec(spec)
    with spec.locating():
        variations = {vary_key(run.vary): run.vary for run in expand(spec, local=True)}
        variants = [variant(spec, vary) for vary in variations.values()]
    found = []
    for one in variants:
        with one.locating():
            if one.workload.built_in:
                found.append(prepare_workload(one.workload, one.cache_folder, progress=progress))
    return list(dict.fromkeys(found))
