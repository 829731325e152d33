"""Compare hpcbench's overlap of communication and compute with Holistic Trace Analysis's.

    python benchmarks/overlap_against_hta.py TRACE.json.gz...

It needs the package HolisticTraceAnalysis, whose repository has traces of NCCL jobs in tests/data.
"""

import gzip
import sys
from pathlib import Path

from hta.trace_analysis import TraceAnalysis

from hpcbench.probe.kernel_trace import read_trace
from hpcbench.probe.spans import Span, compute_beside, divide, merged


def own_overlap(path: Path) -> float | None:
    """By the way that a rank's trace takes in a job."""
    with gzip.open(path, "rt") as file:
        trace = read_trace(file)
    collectives = [(kernel.start, kernel.end) for kernel in trace.collectives]
    compute = compute_beside(merged(trace.compute), collectives)
    spans = [Span(start, end, "compute") for start, end in compute]
    return divide(spans + [Span(start, end, "transfer") for start, end in collectives]).overlap


def hta_overlap(path: Path) -> float:
    analysis = TraceAnalysis(
        trace_files={0: path.name}, trace_dir=str(path.parent), include_last_profiler_step=True
    )
    return float(analysis.get_comm_comp_overlap(visualize=False).comp_comm_overlap_pctg[0]) / 100


def main() -> None:
    print("hpcbench      HTA  trace")
    for path in map(Path, sys.argv[1:]):
        own = own_overlap(path)
        figures = "no collectives   " if own is None else f"{own:8.2%} {hta_overlap(path):8.2%}"
        print(f"{figures}  {path.parent.name}/{path.name}", flush=True)


if __name__ == "__main__":
    main()
