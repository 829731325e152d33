"""Predict a run's hours with `hpcbench request`, then spend them in real checkpointing jobs.

    python benchmarks/job_chain.py

On the test cluster, it benchmarks an unchanged script on 2 CPU ranks, with `measure.checkpoint`.
After each epoch the script validates, logs and saves. The request states none of that, and uses
what was measured. The same script then trains in a chain of jobs, and SLURM's accounting gives the
time spent. Each job saves and stops before a limit of 150 s, which it keeps itself. The work is
sleep, so that a busy machine moves only the start-up. Takes about 5 minutes.
"""

import shlex
import sys
import tempfile
from pathlib import Path

import hpcbench

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.cluster import Cluster, wait_for
from support.commands import hpcbench as command
from support.commands import write_spec

EPOCHS, EPOCH_STEPS, STEP_S, VALIDATION_S, LOGGING_S, LIMIT_S = 24, 16, 0.25, 2, 0.5, 150
STEPS = EPOCHS * EPOCH_STEPS

SCRIPT = f"""
import os, time
from pathlib import Path
import torch, torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.Linear(8, 8)
model.frozen = torch.nn.Parameter(torch.zeros(5_000_000), requires_grad=False)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
deadline, path, step = float(os.environ.get("DEADLINE", "inf")), Path("state.pt"), 0
if path.exists():
    state = torch.load(path)
    model.load_state_dict(state["model"])
    step = state["step"]

def save():
    if dist.get_rank() == 0:
        torch.save({{"model": model.state_dict(), "step": step}}, path)
    dist.barrier()

train = DataLoader(torch.randn(4 * {EPOCH_STEPS}, 8), batch_size=4)
held_out = DataLoader(torch.randn(16, 8), batch_size=4)
late = torch.tensor(0.0)
while step < {STEPS} and not late:
    model.train()
    done = step % {EPOCH_STEPS}
    for index, batch in enumerate(train):
        if index < done:
            continue
        loss = wrapped(batch).square().mean()
        time.sleep({STEP_S})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        late = torch.tensor(float(time.time() > deadline - 2))
        dist.all_reduce(late)
        if late and step % {EPOCH_STEPS}:
            break
    else:
        time.sleep({LOGGING_S})
        model.eval()
        with torch.no_grad():
            for batch in held_out:
                model(batch)
                time.sleep({VALIDATION_S} / len(held_out))
    save()
print("stopped at step", step)
if step == {STEPS}:
    Path("finished").touch()
dist.destroy_process_group()
"""
PROPOSAL = f"""
slurm: {{max_time: {LIMIT_S}s}}
contingency: 0
experiments: [{{name: chain, from: runs/bench, steps: {STEPS}}}]
"""


def predict(folder):
    spec = write_spec(
        folder,
        workload={"script": "train.py", "device": "cpu"},
        batch={"per_device": 4},
        grid={"gpus": [2], "cpus_per_gpu": [1]},
        measure={"warmup_steps": 2, "steps": 56, "checkpoint": True},
        slurm={"gpus_per_node": 2},
    )
    command("submit", spec, "--wait", cwd=folder, timeout=300)
    (folder / "proposal.yaml").write_text(PROPOSAL)
    return hpcbench.request(folder / "proposal.yaml").to_dict()["experiments"][0]


def spend(cluster, folder):
    """The seconds of each job, by SLURM's accounting."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    line = f"DEADLINE=$(($(date +%s) + {LIMIT_S})) srun {shlex.join(torchrun)} train.py"
    options = ["--parsable", "--time=4", "--cpus-per-task=2", f"--chdir={folder}"]
    jobs = []
    while not (folder / "finished").exists():
        job = cluster.run("sbatch", *options, "--wrap", line).strip()
        wait_for(
            lambda job=job: not cluster.run("squeue", "-h", "-j", job),
            "a job",
            timeout=300,
            interval=0.5,
        )
        jobs.append(job)
        log = (folder / f"slurm-{job}.out").read_text()
        assert "stopped at step" in log, f"job {job} failed:\n{log}"
    fields = ("-nXP", "-j", ",".join(jobs), "-o", "State,ElapsedRaw")
    wait_for(lambda: cluster.run("sacct", *fields).count("COMPLETED") == len(jobs), "accounting")
    return [int(row.split("|")[1]) for row in cluster.run("sacct", *fields).split()]


def main():
    with tempfile.TemporaryDirectory() as scratch, Cluster(nodes=1, gpus=2) as cluster:
        folder = Path(scratch)
        (folder / "train.py").write_text(SCRIPT)
        row = predict(folder)
        items = ", ".join(f"{name} {3600 * hours:.1f}" for name, hours in row["hours"].items())
        predicted = 3600 * sum(row["hours"].values())
        print(f"predicted: {predicted:.0f} s in {row['jobs_per_run']} jobs ({items})", flush=True)
        spent = spend(cluster, folder)
        print(f"spent:     {sum(spent)} s in {len(spent)} jobs {spent}")
        print(f"spent over predicted: {sum(spent) / predicted:.3f}")


if __name__ == "__main__":
    main()
