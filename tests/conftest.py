import os
from contextlib import suppress
from pathlib import Path

import pytest

from support.cluster import PACKAGES, Cluster, missing_programs
from support.fabric import Fabric, why_no_fabric
from support.preloaded import preloaded_environment

NO_SLURM = "needs Slurm's programs"
GET_SLURM = f"apt-get install {PACKAGES}"

with suppress(ImportError):  # a GPU node may lack it, and the GPU tests do not use it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One cache of prepared files for the whole suite, apart from the user's."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["HPCBENCH_CACHE"] = str(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_cluster():
    """Slurm's programs reach only a cluster that a test asks for, even on a login node."""
    os.environ["SLURM_CONF"] = os.devnull


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster() as cluster:
        os.environ["SLURM_CONF"] = os.devnull
        yield cluster


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    """Two nodes of 2 GPUs, 16 CPUs and 32 GB, with accounting. Leave it as you found it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(shared_cluster.conf))
        yield shared_cluster


@pytest.fixture(scope="session")
def fabric():
    """Four nodes of 1 GPU, with eth0 at 50 Mbit/s and ib0 at 400. Leave it as you found it."""
    with Fabric() as fabric:
        yield fabric


@pytest.fixture(scope="module")
def preloaded():
    """The jobs of this module's tests start with torch and transformers imported."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in preloaded_environment().items():
            patch.setenv(name, value)
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--require-slurm", action="store_true", help="fail, rather than skip, without Slurm"
    )
    parser.addoption(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the GPU tests"
    )


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` reads only tests/gpu, since a GPU node may lack the login node's libraries."""
    if config.getoption("markexpr") == "gpu" and collection_path.name.startswith("test_"):
        return collection_path.parent.name != "gpu" or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "fabric" in item.fixturenames:
            item.add_marker("fabric")
        if "cluster" in item.fixturenames or item.get_closest_marker("fabric"):
            item.add_marker("slurm")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    stop = pytest.fail if item.config.getoption("--require-slurm") else pytest.skip
    if item.get_closest_marker("slurm") and missing_programs():
        stop(f"{NO_SLURM}: {GET_SLURM}")
    if item.get_closest_marker("fabric") and why_no_fabric():
        stop(why_no_fabric())
    if item.get_closest_marker("gpu") and item.config.getoption("--device") == "cuda":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


def pytest_unconfigure(config):
    """After pytest's own summary, so that it is the last line."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    count = sum(NO_SLURM in str(report.longrepr) for report in skipped)
    if count and not hasattr(config, "workerinput"):
        reporter.write_line(f"{count} Slurm tests were skipped. To run them: {GET_SLURM}")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch, request):
    """A test of campaigns or launches works in its own folder, and leaves no job behind."""
    if request.path.relative_to(Path(__file__).parent).parts[0] not in ("campaign", "launch"):
        yield
        return
    monkeypatch.chdir(tmp_path)
    cluster = request.getfixturevalue("cluster") if "cluster" in request.fixturenames else None
    yield
    if cluster:
        cluster.clear()
