"""The command that writes a first spec."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from hpcbench.cli.options import Gpus, Nodes, Set, with_flags
from hpcbench.cli.output import say, warn

app = typer.Typer()


def _site_names(incomplete: str) -> list[str]:
    from hpcbench.spec.loading import shipped_sites

    return [name for name in shipped_sites() if name.startswith(incomplete)]


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="The spec to write.")] = Path("bench.yaml"),
    site: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="leonardo, lumi, juwels-booster, perlmutter, jean-zay, or a site file. "
            "By default, the cluster is asked.",
            autocompletion=_site_names,
        ),
    ] = None,
    job_script: Annotated[
        Path | None,
        typer.Option("--from", metavar="SCRIPT", help="Your job script, to run as it is."),
    ] = None,
    nodes: Nodes = None,
    gpus: Gpus = None,
    overrides: Set = None,
) -> None:
    """Write a starter spec that fits your cluster."""
    import hpcbench
    from hpcbench.slurm.discovery import is_mig_slice

    flags = with_flags(overrides, nodes, gpus, None)
    hpcbench.init(file, site=site, job_script=job_script, overrides=flags)
    slurm = hpcbench.load_spec(file).slurm
    if job_script:
        say(f"Wrote {file} for {job_script}.")
    elif slurm.site != "generic":
        say(f"Wrote {file} for {slurm.site}.")
    elif slurm.cpus_per_node:
        gpus = "no GPUs" if slurm.gpu_request == "none" else f"{slurm.gpus_per_node} GPUs"
        shape = f"{gpus} and {slurm.cpus_per_node} {'cores' if slurm.counts_cores else 'CPUs'}"
        say(f"Wrote {file} for partition {slurm.partition}, whose nodes have {shape}.")
    else:
        say(f"Wrote {file}. No partition was found to fit it to, so check its slurm section.")
    if is_mig_slice(slurm.gpu_name):
        warn(f"{slurm.gpu_name} is a MIG slice, and NCCL cannot join several; use grid.gpus: [1]")
    if slurm.account:
        say(f"Jobs will charge the account {slurm.account}.")
    elif slurm.needs_account:
        warn("this site needs an account: set slurm.account")
    print(f"Next: hpcbench plan {shlex.quote(str(file))}")
