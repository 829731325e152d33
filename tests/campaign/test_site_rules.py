"""Jobs on clusters whose sbatch or nodes have rules of their own."""

import re
import sys
from collections import Counter

import pytest

from hpcbench import InputError
from support.campaigns import Bench, wrap
from support.cluster import Cluster

ECHO = {"command": [sys.executable, "-S", "-c", "import os; print(os.environ.get('MINE'))"]}


def refuse(monkeypatch, pattern, words):
    """Put a filter before sbatch that refuses a script with a matching option."""
    test = f"grep -qE '^#SBATCH --({pattern})' <<<\"$script\" && {{ echo '{words}' >&2; exit 1; }}"
    body = f'[ "$1" = --test-only ] || exec $real "$@"; script=$(cat); {test}'
    wrap(monkeypatch, "sbatch", f'{body}; exec $real "$@" <<<"$script"')


@pytest.mark.parametrize(
    ("pattern", "flags"),
    [
        ("mem=", ["slurm.memory_request=mem-per-cpu"]),
        ("gres=", ["slurm.gpu_request=gpus-per-node"]),
        (
            "gres=|mem=|mem-per-cpu=",
            ["slurm.memory_request=mem-per-gpu", "slurm.gpu_request=gpus-per-node"],
        ),
    ],
)
def test_a_refusal_names_the_settings_that_sbatch_accepts(cluster, monkeypatch, pattern, flags):
    refuse(monkeypatch, pattern, "against site policy")
    bench = Bench(workload=ECHO, slurm={"mem": "1G"})
    with pytest.raises(InputError, match="against site policy") as refused:
        bench.submit()
    assert re.findall(r"--set ([^ `]+)", str(refused.value)) == flags
    bench.submit(*flags)
    assert [run.state for run in bench.ended()] == ["done"]


@pytest.mark.parametrize(
    ("pattern", "words", "key"),
    [
        ("mem", "Memory may not be requested", "slurm.memory_request"),
        ("gres|gpus", "Invalid generic resource (gres) specification", "slurm.gpu_request"),
    ],
)
def test_a_refusal_of_every_spelling_names_the_keys(cluster, monkeypatch, pattern, words, key):
    refuse(monkeypatch, pattern, words)
    with pytest.raises(InputError, match=key):
        Bench(workload=ECHO, slurm={"mem": "1G"}).submit()


@pytest.mark.parametrize(
    ("wrapper", "options", "printed"),
    [
        ('exec $real --export=NONE "$@"', {}, "kept"),
        ('SBATCH_EXPORT=NONE exec $real "$@"', {}, "kept"),
        ('exec $real "$@"', {"export": "PATH,SLURM_CONF"}, "None"),
    ],
)
def test_only_the_user_drops_the_shells_variables(cluster, monkeypatch, wrapper, options, printed):
    wrap(monkeypatch, "sbatch", wrapper)
    monkeypatch.setenv("MINE", "kept")
    bench = Bench(workload=ECHO, grid={"repeats": 2}, slurm={"options": options})
    bench.submit()
    bench.ended()
    assert [log.read_text().strip() for log in bench.folder.rglob("node-0.log")] == [printed] * 2


@pytest.mark.slurm
@pytest.mark.slow
def test_to_bind_ranks_a_step_gets_every_core_of_a_whole_node():
    with Cluster(
        nodes=1,
        cpus="16 Sockets=4 CoresPerSocket=4 ThreadsPerCore=1",
        accounting=False,
        partitions={"gpu": "Default=YES OverSubscribe=EXCLUSIVE"},
        settings={"DebugFlags": "Steps", "SlurmctldDebug": "verbose"},
    ) as cluster:
        # SLURM before 23.11 passes the count on only in this way.
        slurm = {"bind": "gpu", "env": {"SRUN_CPUS_PER_TASK": "2"}}
        bench = Bench(workload=ECHO, grid={"cpus_per_gpu": 2}, slurm=slurm)
        bench.submit()
        assert [(run.state, run.detail) for run in bench.ended()] == [("done", "")]
        step = (cluster.folder / "slurmctld.out").read_text().split("step alloc on job node")[0]
    assert Counter(re.findall(r"alloc Node:0 Socket:(\d+)", step)) == dict.fromkeys("0123", 4)
