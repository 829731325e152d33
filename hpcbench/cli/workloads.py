"""Commands that prepare and profile a workload."""

import gc
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from hpcbench.cli.options import Json, Set, SpecFile
from hpcbench.cli.output import print_json, print_table, say

if TYPE_CHECKING:
    from hpcbench.workloads.profiling.step_profile import Module, Profile

app = typer.Typer()

_MEMORY_ROWS = {
    "weights_bytes": "Weights",
    "gradients_bytes": "Gradients",
    "optimizer_bytes": "Optimizer state",
    "activations_bytes": "Activations",
    "after_load_bytes": "After load",
    "after_forward_bytes": "After forward",
    "after_backward_bytes": "After backward",
    "peak_bytes": "Peak",
}


@app.command()
def prepare(spec: SpecFile, set_: Set = None) -> None:
    """Download and tokenize once, so that jobs can run offline."""
    from hpcbench.spec.loading import load_spec
    from hpcbench.workloads.data.cache import DataInfo
    from hpcbench.workloads.prepare import prepare as prepare_spec

    found = prepare_spec(load_spec(spec, set_ or ()), progress=True)
    if not found:
        say("Nothing to prepare: the spec runs your own program.")
    for prepared in found:
        info = DataInfo.load(str(prepared.data))
        held_out = f", and {info.eval_samples:,} to evaluate on" if info.eval_samples else ""
        say(f"Prepared {info.samples:,} samples from {info.documents:,} documents{held_out}.")
        details = {
            "Columns": ", ".join(f"{name} as {role}" for role, name in info.columns.items()),
            "Labels": ", ".join(info.labels[:10]) + (", ..." if info.labels[10:] else ""),
            "Model": prepared.model,
            "Data": prepared.data,
        }
        for name, detail in details.items():
            if detail:
                print(f"  {name + ':':<8} {detail}")


@app.command()
def profile(
    spec: SpecFile,
    set_: Set = None,
    json: Json = False,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Run nothing: needs no GPU and makes no weights.")
    ] = False,
    depth: Annotated[int, typer.Option(min=0, help="Levels of modules to show.")] = 4,
) -> None:
    """Show the parameters, FLOPs and memory of one step."""
    from hpcbench.spec.loading import load_spec

    loaded = load_spec(spec, set_ or ())  # before torch, so that a mistake is reported at once
    if estimate:
        gc.disable()  # scanning torch's modules takes seconds, and frees almost nothing
    from hpcbench.workloads.profile import profile as profile_step

    try:
        found = profile_step(loaded, estimate=estimate)
    finally:
        gc.freeze()  # or they are scanned again at exit
        gc.enable()
    if json:
        print_json(found.model_dump(mode="json"))
    else:
        _show_totals(found)
        _show_modules(found, depth)
        _show_memory(found)


def _show_totals(found: "Profile") -> None:
    verb = "run on" if found.memory.measured else "estimated for"
    say(
        f"{found.model}: {found.micro_batch:,} × {found.seq_len:,} tokens in {found.precision}, "
        f"{verb} one {found.device} device"
    )
    say(f"Parameters: {found.parameters:,}, of which {found.trainable_parameters:,} trainable\n")
    rows = [
        (name, f"{passes.forward:,}", f"{passes.backward:,}")
        for name, passes in (("FLOPs", found.flops_per_sample), ("MACs", found.macs_per_sample))
    ]
    print_table(("Per sample", "Forward", "Backward"), rows)


def _show_modules(found: "Profile", depth: int) -> None:
    header = ["Module", "Params", "Fwd FLOPs", "Bwd FLOPs"]
    header += ["Fwd ms", "Bwd ms"] if found.latency_s else []
    rows = []
    for label, module in _outline(found.modules, depth):
        flops, seconds = module.flops_per_sample, module.latency_s
        row = [label, *map(_short, (module.parameters, flops.forward, flops.backward))]
        times = (seconds.forward, seconds.backward) if seconds else ()
        rows.append(row + [f"{1000 * time:,.1f}" for time in times])
    print()
    print_table(header, rows)


def _outline(modules: list["Module"], depth: int) -> Iterator[tuple[str, "Module"]]:
    """The modules with parameters or FLOPs. Of a list of layers, only the first is shown."""
    siblings = Counter(module.name.rpartition(".")[0] for module in modules[1:])
    for module in modules:
        path = module.name.removeprefix("base_model.model.").split(".") if module.name else []
        wrapper = module.name in ("base_model", "base_model.model")  # peft's
        repeated = any(part.isdigit() and int(part) for part in path[:3])
        if len(path) > depth or wrapper or repeated:
            continue
        if module.parameters or module.flops_per_sample.forward:
            label = path[-1] if path else module.type
            if label == "0" and len(path) <= 3:
                label = f"0 (first of {siblings[module.name.rpartition('.')[0]]})"
            yield "  " * len(path) + label, module


def _show_memory(found: "Profile") -> None:
    columns = {
        name.capitalize(): sizes for name, sizes in found.memory.model_dump().items() if sizes
    }
    rows = []
    for key, title in _MEMORY_ROWS.items():
        cells = ["" if one[key] is None else f"{one[key] / 2**20:,.1f}" for one in columns.values()]
        if any(cells):
            rows.append([title, *cells])
    print()
    print_table(["Memory, MiB", *columns], rows)


def _short(count: float) -> str:
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= scale:
            return f"{count / scale:.1f}{prefix}"
    return f"{count:.0f}"
