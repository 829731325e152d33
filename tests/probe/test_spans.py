"""The arithmetic of overlap, and the reading of a profiler's trace."""

import io
import json
import random

import pytest

from hpcbench.probe.kernel_trace import MARK, read_trace
from hpcbench.probe.spans import Span, collective_spans, compute_beside, divide, gaps, merged

KINDS = ("compute", "transfer", "wait")


def intervals(rng, count, longest):
    starts = [rng.randrange(200) for _ in range(count)]
    return [(start, start + rng.randrange(longest)) for start in starts]


def moments(some):
    return {moment for start, end, *_ in some for moment in range(start, end)}


@pytest.mark.parametrize("seed", range(30))
def test_a_division_equals_a_count_of_each_moment(seed):
    rng = random.Random(seed)
    spans = [Span(*each, rng.choice(KINDS)) for each in intervals(rng, 15, 40)]
    compute, transfer, wait = (moments(s for s in spans if s.kind == kind) for kind in KINDS)
    assert divide(spans) == (len(transfer), len(transfer - compute - wait), len(wait - compute))


@pytest.mark.parametrize("seed", range(30))
def test_gaps_are_all_other_moments(seed):
    some = intervals(random.Random(seed), 10, 30)
    assert moments(gaps(some, 20, 180)) == set(range(20, 180)) - moments(some)


@pytest.mark.parametrize("seed", range(30))
def test_fewer_intervals_of_compute_hide_each_collective_as_much(seed):
    rng = random.Random(seed)
    compute = [(n / 10, n / 10 + rng.random() / 11) for n in range(3000) if rng.random() < 0.8]
    collectives = intervals(rng, 5, 60)
    fewer = compute_beside(merged(compute), collectives)
    assert len(fewer) <= 40
    for collective in collectives:
        exact, kept = (
            divide([Span(*collective, "transfer"), *(Span(*c, "compute") for c in each)])
            for each in (compute, fewer)
        )
        assert kept == pytest.approx(exact)


def test_a_collective_waits_first_and_transfers_last():
    spans = [*collective_spans(0, 10, transfer_s=4), Span(0, 7, "compute")]
    assert divide(spans) == (4, 3, 0) and divide(spans).overlap == 0.25
    assert divide([]).overlap is None


def trace_of(kernels, marks=()):
    """Kernels are (name, launched, start, length), and marks (start, length), in seconds."""
    events = []

    def add(category, name, start, length, **args):
        times = {"ts": 1.7e15 + start * 1e6, "dur": length * 1e6}
        events.append({"ph": "X", "cat": category, "name": name, "args": args} | times)

    add("cuda_runtime", "cudaStreamIsCapturing", 0, 0, correlation=0)
    for number, (name, launched, start, length) in enumerate(kernels, 1):
        add("gpu_memcpy" if "Memcpy" in name else "kernel", name, start, length, correlation=number)
        if launched is not None:
            add("cuda_driver", "cuLaunchKernelEx", launched, 0, correlation=number)
    for number, mark in enumerate(marks):
        add("user_annotation", f"{MARK}{number}", *mark)
        add("gpu_user_annotation", f"{MARK}{number}", 99, 1)
    return read_trace(io.StringIO(json.dumps({"traceEvents": events})))


def test_kernels_are_compute_or_collectives_and_copies_are_neither():
    names = ["gemm", "Memcpy HtoD", "ncclDevKernel_AllGather", "ncclKernel_Sum", "rccl_main_kernel"]
    trace = trace_of([(name, 0, start, 1) for start, name in enumerate(names)])
    assert trace.compute == [(0, 1)]
    assert [kernel.start for kernel in trace.collectives] == [2, 3, 4]


def test_a_kernel_belongs_to_the_call_or_the_batch_that_launched_it():
    nccl = "ncclDevKernel_Generic"
    kernels = [(nccl, None, 0, 1), (nccl, 3.5, 20, 2), (nccl, 9, 30, 3)]
    empty_call, all_reduce, send, recv = (1, 1), (3, 1), (5, 1), (7, 1)
    trace = trace_of(kernels, [empty_call, all_reduce, send, recv])
    assert trace.kernels_of([0, 1, 2, 3]) == ({1: (20, 22), 2: (30, 33), 3: (30, 33)}, 0)


def test_a_kernel_that_no_call_launched_is_a_stray():
    trace = trace_of([("ncclKernel", 1.5, 10, 1), ("ncclKernel", 5, 12, 1)], [(1, 1)])
    assert trace.kernels_of([0]) == ({0: (10, 11)}, 1)
