"""The `check` command, and how its outcome is shown."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from hpcbench.cli.options import Gpus, Json, Set, SpecFile, with_flags
from hpcbench.cli.output import print_json, print_table, say, styled
from hpcbench.text import counted, listing

if TYPE_CHECKING:
    from hpcbench.cluster.check.records import Checkup

app = typer.Typer()

_MOST_ROWS = 16


@app.command()
def check(
    spec: SpecFile,
    nodes: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="Whole nodes to use; by default 2. From 3, a slow one is named."
        ),
    ] = None,
    gpus: Gpus = None,
    as_json: Json = False,
    overrides: Set = None,
) -> None:
    """Test the network, devices and cores in one short job."""
    import hpcbench

    loaded = hpcbench.load_spec(spec, with_flags(overrides, None, gpus, None))
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        checkup = hpcbench.check(loaded, nodes=_largest(nodes))
    if as_json:
        print_json(checkup.to_json())
    else:
        _show_ranks(checkup)
        _show_network(checkup)
        _show_collectives(checkup)
        _show_findings(checkup)
    if checkup.findings:
        raise typer.Exit(1)


def _largest(nodes: str | None) -> int | None:
    """`--nodes` may be the list that `submit` takes."""
    try:
        return None if nodes is None else max(map(int, nodes.split(",")))
    except ValueError:
        raise typer.BadParameter(f"{nodes!r} is not a number", param_hint="--nodes") from None


def _show_ranks(checkup: "Checkup") -> None:
    from hpcbench.cluster.check.findings import flops, spans

    ranks = checkup.ranks
    if not ranks:
        return
    first = ranks[0]
    say(f"\nThe ranks run Python {first.python_version} and torch {first.torch} on {first.device}:")
    say(first.python, indent=2)
    on_gpu = any(each.cpus_near_gpu for each in ranks)
    header = ["rank", "node", "cores", "CPU IDs"]
    if on_gpu:
        header.append("beside its GPU")
    slowest = sorted(ranks, key=lambda each: each.flops_per_s)[:_MOST_ROWS]
    rows = []
    for each in sorted(slowest, key=lambda each: each.rank):
        row = [str(each.rank), each.node, str(len(each.cores)), spans(each.cpus)]
        if on_gpu:
            row.append(spans(each.cpus_near_gpu or ()))
        rows.append([*row, flops(each.flops_per_s)])
    say()
    print_table([*header, "matrix product"], rows, left=(1,))
    _say_left_out(len(ranks), "rank")


def _show_network(checkup: "Checkup") -> None:
    from hpcbench.launch.results.network_use import rate

    network = checkup.network
    if network or checkup.interfaces:
        say()
    if network and network.transport:
        over = f" on {network.interface}" if network.interface else ""
        say(f"The network in use: {network.transport}{over}.")
    elif network:
        say(f"The network in use is unknown: {network.reason}.")
    if checkup.interfaces:
        rates = (f"{rate(value)} on {name}" for name, value in checkup.interfaces.items())
        say(f"One TCP stream gets {listing(rates)}.")
    if checkup.links:
        slowest = sorted(checkup.links, key=lambda each: each.bytes_per_s)[:_MOST_ROWS]
        rows = [
            [*each.nodes, rate(each.bytes_per_s), rate(each.reverse_bytes_per_s)]
            for each in slowest
        ]
        say()
        print_table(["from", "to", "bandwidth", "back"], rows, left=(0, 1))
        _say_left_out(len(checkup.links), "link")


def _show_collectives(checkup: "Checkup") -> None:
    from hpcbench.launch.results.network_use import rate

    collectives = checkup.collectives
    if not collectives:
        return
    cells = {(each.bytes, each.name): rate(each.bus_bytes_per_s) for each in collectives}
    names = list(dict.fromkeys(each.name for each in collectives))
    rows = [
        [_size(size), *(cells.get((size, name), "") for name in names)]
        for size in sorted({each.bytes for each in collectives})
    ]
    say(f"\nBus bandwidth on {counted(collectives[0].ranks, 'rank')}:\n")
    print_table(["message", *names], rows, left=())


def _show_findings(checkup: "Checkup") -> None:
    for finding in checkup.findings:
        print(f"\n{styled(finding.check, 'bold red')}")
        say(finding.message, indent=2)
        if finding.remedy.startswith(("--", "hpcbench ", "unset ")):
            print(f"  {finding.remedy}")  # on one line, to be pasted
        else:
            say(finding.remedy, indent=2)
    if any("--set" in each.remedy for each in checkup.findings):
        say("\nRun check again with the --set, then put its key in the spec.")
    elif not checkup.findings:
        say("\nNothing is wrong.")


def _size(size: int) -> str:
    """The power of 2 that was rounded down to whole shares of the ranks: `1 KiB` for 1,020."""
    thousands, rest = divmod((size - 1).bit_length(), 10)
    return f"{2**rest} {('B', 'KiB', 'MiB', 'GiB')[thousands]}"


def _say_left_out(count: int, noun: str) -> None:
    if count > _MOST_ROWS:
        say(f"These are the slowest of {counted(count, noun)}; --json lists them all.")
