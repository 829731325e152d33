"""From the ranks' reports to a run's figures. docs/methods.md defines each."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import zip_longest
from statistics import fmean, median, quantiles

from hpcbench.launch.results.communication import StepParts, Watched
from hpcbench.launch.results.peaks import peak_flops_per_s
from hpcbench.launch.results.replicas import Replicas
from hpcbench.launch.results.whole_counts import usual_samples
from hpcbench.probe.facts import Notes, RankReport, RankWindow, total, usable_warmup
from hpcbench.probe.records import Exchange
from hpcbench.probe.sensors.gpu_use import total_energy_j, usage
from hpcbench.probe.step_statistics import relative_error
from hpcbench.probe.timeline import PAUSES
from hpcbench.spec.measure import Measure
from hpcbench.store.result import Metrics, Observed, Rank, Steps, Straggler

_STRAGGLER_SHARE = 0.05
_SAME_BATCH = 0.03


class Figures:
    """A run's figures, over the timed window of all ranks."""

    def __init__(
        self,
        reports: Sequence[RankReport],
        measure: Measure,
        notes: Notes,
        replicas: Replicas | None = None,
    ) -> None:
        self.reports, self.measure, self.notes = reports, measure, notes
        self.replicas = replicas or Replicas(reports)
        self.warmup, self.warmed_up = usable_warmup(reports, measure.warmup_steps)
        self.stopped_by = max(reports, key=lambda report: report.end).stopped_by
        self.windows = [RankWindow(report, slice(self.warmup, report.end)) for report in reports]
        self.slowest = max(self.windows, key=lambda window: sum(window.time_s))
        self.window_s = sum(self.slowest.time_s)
        self.watched = Watched(self.windows)
        self.ranks_work_alone = len(reports) == 1 or notes.independent_ranks
        self.nodes: dict[tuple[str, str | None], list[RankReport]] = {}
        for report in reports:
            self.nodes.setdefault((report.host, report.node_rank), []).append(report)

    def observed(self) -> Observed:
        reports = self.reports
        cores, cpus, ranks = min(map(cores_of, self.nodes.values()), key=lambda n: n[0] / n[2])
        return Observed(
            world_size=len(reports),
            nodes=len(self.nodes),
            device=reports[0].device,
            dtype=reports[0].dtype,
            device_name=reports[0].device_name,
            hosts=list(dict.fromkeys(report.host for report in reports)),
            ranks=[self._rank(index) for index in range(len(reports))],
            parallel=self.notes.parallel,
            layout=self.replicas.degrees(),
            replicas=len(self.replicas.groups),
            global_batch=self.global_batch(),
            cores_per_gpu=cores / ranks or None,
            threads_per_core=cpus / cores if cores else None,
            graph_breaks=max(
                (n for r in reports if (n := r.graph_breaks) is not None), default=None
            ),
            other_collectives=None if self.watched.reason else self.watched.other_calls(),
            passes=min(report.passes for report in reports) if reports[0].batches else None,
            taken_as=self.notes.taken_as,
        )

    def _rank(self, index: int) -> Rank:
        window, report, parts = self.windows[index], self.reports[index], self._parts(index)
        return Rank(
            rank=report.rank,
            host=report.host,
            device_id=report.device_id,
            affinity=report.affinity,
            cores=len(report.physical_cores) or None,
            threads=report.threads,
            loader_workers=report.loader_workers,
            step_time_s=fmean(window.time_s) if window.time_s else None,
            data_wait_s=window.mean("wait"),
            compute_s=parts.compute_s if parts else None,
            comm_s=parts.comm_s if parts else None,
            comm_wait_s=parts.wait_s if parts else None,
            input_elements=self.watched.input_elements(index),
            weights_checksum=report.weights_checksum,
            data_checksum=report.data_checksum,
        )

    def usual_batch(self) -> float | None:
        return total(map(usual_samples, self.reports))

    def global_batch(self) -> float | None:
        """The usual one, unless that over the step time would not be the rate: then the mean."""
        usual, samples = self.usual_batch(), self.metrics.samples
        if not (usual and samples):
            return usual
        mean = samples / len(self.slowest.time_s)
        return usual if math.isclose(usual, mean, rel_tol=_SAME_BATCH) else round(mean, 3)

    def left_out_s(self) -> dict[str, float]:
        """Each kind of pause up to the window's end, on the rank where it was longest."""
        found = {}
        for name in PAUSES:
            seconds = max(sum(r.series.laps.get(name, [])[: r.end]) for r in self.reports)
            found["other" if name == "excluded" else name] = seconds
        return {name: seconds for name, seconds in found.items() if seconds}

    def steps(self) -> Steps:
        slowest = self.slowest
        by_rank = (window.report.series.loss[window.span] for window in self.windows)
        by_step = [[x for x in losses if x is not None] for losses in zip_longest(*by_rank)]
        loss = [sum(losses) / len(losses) if losses else math.nan for losses in by_step]
        return Steps(
            time_s=slowest.time_s,
            data_wait_s=self._laps("wait") or [],
            forward_s=self._laps("forward"),
            backward_s=self._laps("backward"),
            optimizer_s=self._laps("optimizer"),
            loss=[x if math.isfinite(x) else None for x in loss] if any(by_step) else None,
            warmup_time_s=slowest.report.series.time_s[: self.warmup],
            stopped_by=self.stopped_by,
        )

    @cached_property
    def metrics(self) -> Metrics:
        if not self.window_s:
            return Metrics()
        step_s = fmean(self.slowest.time_s)
        parts = [
            self._work(),
            self._step_parts(step_s),
            self._communication(step_s),
            self._gpu_use(),
            self._one_time_costs(step_s),
        ]
        figures = {}
        for part in parts:
            figures.update(part.model_dump(exclude_unset=True))
        return Metrics(**figures)

    def _work(self) -> Metrics:
        samples = total(count for window in self.windows for count in window.samples)
        tokens = total(count for window in self.windows for count in window.tokens)
        flops, peak = self.notes.flops_per_sample, self._peak()
        flops_per_s = flops * samples / self.window_s if flops and samples else None
        return Metrics(
            window_s=self.window_s,
            samples=None if samples is None else round(samples),
            tokens=None if tokens is None else round(tokens),
            samples_per_s=_over(samples, self.window_s),
            tokens_per_s=_over(tokens, self.window_s),
            flops_per_sample=flops,
            flops_per_s=flops_per_s,
            peak_flops_per_s=peak,
            mfu=_over(flops_per_s, peak * len(self.reports)) if peak else None,
        )

    def _step_parts(self, step_s: float) -> Metrics:
        wait_s = self._mean("wait")
        return Metrics(
            step_time_s=step_s,
            step_time_error=relative_error(self.slowest.time_s),
            data_wait_s=wait_s,
            data_wait_share=_over(wait_s, step_s),
            loader_batch_s=_largest(report.loader_batch_s for report in self.reports),
            forward_s=self._mean("forward"),
            backward_s=self._mean("backward"),
            optimizer_s=self._mean("optimizer"),
            gc_s=max(window.gc_s() for window in self.windows),
            latency_s=self._latency(),
        )

    @cached_property
    def exchanges(self) -> list[Exchange]:
        return [] if self.watched.reason else self.watched.exchanges()

    def _communication(self, step_s: float) -> Metrics:
        watched, found = self.watched, self.reports[0].communication
        comm_s = error_s = overlap = None
        if not watched.reason:
            comm_s, error_s, overlap = watched.comm_s(), watched.comm_error_s(), watched.overlap()
        return Metrics(
            comm_s=comm_s,
            comm_share=_over(comm_s, step_s),
            comm_share_error=_over(error_s, step_s),
            allreduce_bytes_per_s=found.all_ranks.bytes_per_s,
            allreduce_latency_s=found.all_ranks.latency_s,
            node_allreduce_bytes_per_s=found.one_node.bytes_per_s,
            node_allreduce_latency_s=found.one_node.latency_s,
            gradient_bytes=self.notes.gradient_bytes,
            exchange_alone_s=sum(found.alone_s.values()) or None,
            overlap_share=overlap,
        )

    def _gpu_use(self) -> Metrics:
        gpus = [usage(report.gpu_samples, self.window_s) for report in self.reports]
        return Metrics(
            gpu_utilization=_over(total(gpu.utilization for gpu in gpus), len(gpus)),
            energy_j=total_energy_j(gpus, self.reports[0].device_name or ""),
            queued_s=self.slowest.queued_s(),
        )

    def _one_time_costs(self, step_s: float) -> Metrics:
        reports = self.reports
        warmup_s = sum(self.slowest.report.series.time_s[: self.warmup])
        whole_s = max(sum(report.series.time_s[: report.end]) for report in reports)
        return Metrics(
            startup_s=_largest(report.startup_s for report in reports),
            loader_startup_s=_largest(report.series.first_wait_s for report in reports),
            compile_s=_largest(report.compile_s for report in reports),
            warmup_overhead_s=max(0, warmup_s - self.warmup * step_s) if self.warmup else None,
            time_to_solution_s=whole_s if self.stopped_by == "epochs" else None,
        )

    def straggler(self) -> Straggler | None:
        """The rank whose compute and data wait exceed the others' by 5% of a step and by noise."""
        if len(self.windows) < 2 or not all(window.time_s for window in self.windows):
            return None
        # Without watched steps, the wait for data alone may still show who is late.
        by_rank = [self._parts(index) for index in range(len(self.windows))]
        own = [
            (window.mean("wait") or 0.0) + (parts.compute_s if parts else 0.0)
            for window, parts in zip(self.windows, by_rank, strict=True)
        ]
        late = own.index(max(own))
        delay_s = own[late] - median(own[:late] + own[late + 1 :])
        window = self.windows[late]
        computes_s = [] if self.watched.reason else self.watched.computes(late)
        noise_s = sum(
            (relative_error(times) or 0.0) * fmean(times)
            for times in (computes_s, window.laps("wait"))
            if times
        )
        if delay_s <= max(_STRAGGLER_SHARE * fmean(self.slowest.time_s), noise_s):
            return None
        return Straggler(rank=window.report.rank, host=window.report.host, delay_s=delay_s)

    @cached_property
    def _last_to_start(self) -> list[RankWindow]:
        """For each step, the rank that waited longest for data. The others waited for that rank."""
        steps = len(self.slowest.time_s)
        last, longest = [self.slowest] * steps, self.slowest.laps("wait") or [0.0] * steps
        for window in [] if self.notes.independent_ranks else self.windows:
            for step, wait_s in enumerate((window.laps("wait") or [])[:steps]):
                if wait_s > longest[step]:
                    last[step], longest[step] = window, wait_s
        return last

    def _laps(self, name: str) -> list[float] | None:
        """A part of each step, from one rank at a time, so that the parts add up to a step."""
        own = self.slowest.laps(name)
        # The replay of a CUDA graph has no phases, though the steps before its capture had.
        if own is None or (name in ("forward", "backward", "optimizer") and not any(own)):
            return None
        columns = (window.report.series.laps.get(name) for window in self._last_to_start)
        return [column[step] if column else 0.0 for step, column in enumerate(columns, self.warmup)]

    def _mean(self, name: str) -> float | None:
        return fmean(laps) if (laps := self._laps(name)) else None

    def _parts(self, index: int) -> StepParts | None:
        window = self.windows[index]
        if not self.watched.reason:
            return self.watched.parts[index]
        if window.time_s and self.ranks_work_alone:
            return StepParts(fmean(window.time_s) - (window.mean("wait") or 0.0), 0.0, 0.0)
        return None

    def _peak(self) -> float | None:
        if self.measure.peak_tflops:
            return self.measure.peak_tflops * 1e12
        peaks = {peak_flops_per_s(report.device_name, report.dtype) for report in self.reports}
        return peaks.pop() if len(peaks) == 1 else None

    def _latency(self) -> dict[str, float] | None:
        batches: list[float] = []
        for window in self.windows:
            series = window.report.series
            per_step = len(series.batch_s) // max(1, len(series.time_s))
            batches += series.batch_s[self.warmup * per_step : window.report.end * per_step]
        cuts = quantiles(batches, n=100, method="inclusive") if batches[1:] else batches * 99
        return {f"p{n}": cuts[n - 1] for n in (50, 90, 99)} if cuts else None


def cores_of(node: Sequence[RankReport]) -> tuple[int, int, int]:
    """The physical cores and the hardware threads that a node's ranks could use, and the ranks."""
    cores = {core for report in node for core in report.physical_cores}
    return len(cores), len({cpu for report in node for cpu in report.affinity}), len(node)


def _largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _over(value: float | None, whole: float) -> float | None:
    return None if value is None else value / whole
