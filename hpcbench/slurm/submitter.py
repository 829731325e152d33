"""Getting arrays into SLURM's queue: tested, held, recorded, then released."""

import io
import logging
import math
import re
import shutil
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext, redirect_stderr, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from hpcbench.atomic_files import write_atomic, writing
from hpcbench.errors import HpcbenchError, InputError
from hpcbench.slurm import batch_script, queue, refusals
from hpcbench.slurm.client import SlurmError, exporting_all, on_cluster, query, scrubbed_environment
from hpcbench.slurm.planning import Array, Element
from hpcbench.store.attempt_files import CANCELLED, Ended
from hpcbench.store.cancellations import CancelWatch
from hpcbench.store.folder import BATCH_SCRIPT, VERDICT, Campaign
from hpcbench.store.job import Job
from hpcbench.store.privacy import access_mode, restrict
from hpcbench.store.program import keep_script
from hpcbench.store.smoke_tests import sharing_budget
from hpcbench.store.submissions import (
    RELEASED,
    UNKNOWN_JOB,
    Outcome,
    Submission,
    read_submissions,
)
from hpcbench.text import counted

logger = logging.getLogger(__name__)

_QUEUE_FULL = re.compile(
    r"(?:Max|Grp)SubmitJob|temporarily unable to accept job|Resource temporarily unavailable"
)
_NO_SUCH_NODES = re.compile("node configuration is not available|Required node not available")
_NO_ANSWER = re.compile("timed out|Unable to contact slurm controller|Zero Bytes|no answer")
_READ_AS_WRITTEN = re.compile(r"[^%\\\"\x00-\x1f]*")
"""Paths in which SLURM and submitit take no character for a pattern or a quote."""
_TRIES = 3
_OVER = (CANCELLED, VERDICT, Ended.FILE)

JobFunction = Callable[[list[str], str], None]
"""What each SLURM job runs, given the folders of its attempts and the name of its submission."""


def require_sbatch() -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise HpcbenchError(
            "sbatch is not on the PATH; run this on a cluster's login node, or use "
            "`hpcbench submit --local` to run the jobs on this machine"
        )


def vet(arrays: Sequence[Array]) -> list[Array]:
    """The arrays, once `sbatch --test-only` has passed every shape. Raises `InputError`."""
    return [_vetted(array) for array in arrays]


@dataclass
class Sender:
    """Submits arrays for as long as the decisions behind them hold."""

    campaign: Campaign
    function: JobFunction
    cancels: CancelWatch
    spare_gpu_hours: float = math.inf
    """What the budget leaves once these arrays are in."""
    known: set[str] = field(default_factory=set)
    """The submissions whose cost that allows for."""
    outdated: bool = False
    """Whether it stopped because another command cancelled runs or took the budget."""

    def send(self, arrays: Sequence[Array], max_array_size: int | None) -> list[Job]:
        """Submit as much as the queue takes. Returns the jobs that went in."""
        cluster = queue.cluster_name() if arrays else ""
        sent: list[Job] = []
        for array in arrays:
            size = len(array.elements) if max_array_size is None else max(1, max_array_size)
            while array.elements:
                if self.outdated or not (room := _room_for(array.part(0, size))):
                    return sent
                sent += self._send_array(array.part(0, room), cluster)
                array = array.part(room)
        return sent

    def _send_array(self, array: Array, cluster: str, tries: int = _TRIES) -> list[Job]:
        campaign = self.campaign
        held = array.slurm.held_gpus(array.resources.gpus)
        submission = Submission.begin(campaign, array.resources, cluster, len(array.elements), held)
        self.known.add(submission.name)
        try:
            if self._cancelled(array) or self._is_over_budget():
                self.outdated = True
                submission.give_up("another command cancelled its runs, or took the budget")
                return []
            array = replace(array, elements=tuple(claim(campaign, submission, array.elements)))
            if not array.elements:
                submission.give_up("another command submitted these runs")
                return []
            job_id = _sbatch_held(campaign, submission, array, self.function)
            submission = submission.settle(outcome_of(job_id, array.elements))
        except BaseException as error:
            submission.give_up(str(error).strip().partition("\n")[0] or "it was interrupted")
            # sbatch can time out and still have created the job, without the files that it needs.
            with suppress(SlurmError):
                query("scancel", f"--name={submission.name}", timeout_s=20)
            if isinstance(error, SlurmError) and _QUEUE_FULL.search(str(error)):
                return []
            if not (isinstance(error, SlurmError) and _NO_ANSWER.search(str(error)) and tries > 1):
                raise
            logger.warning("sbatch did not answer; trying again.")
            again = tuple(
                tuple(job.model_copy(update={"attempt": job.attempt + 1}) for job in element)
                for element in array.elements
            )
            return self._send_array(replace(array, elements=again), cluster, tries - 1)
        if submission.job_id != job_id:  # given up, or cancelled, by another command
            query("scancel", job_id)
            return []
        # A `cancel` that starts after this look finds the job on record.
        if cancelled := self._cancelled(array):
            for job in cancelled:
                (campaign.attempt(job.run.id, job.attempt).folder / CANCELLED).touch()
            queue.cancel_jobs(_idle_elements(campaign, submission, None))
        if len(cancelled) < len(array.jobs):
            _release(submission)
        return array.jobs

    def _cancelled(self, array: Array) -> list[Job]:
        ids = self.cancels.among(job.run.id for job in array.jobs)
        return [job for job in array.jobs if job.run.id in ids]

    def _is_over_budget(self) -> bool:
        """Each submitter records its cost and then looks, so of two at least one sees the other."""
        if self.spare_gpu_hours == math.inf:
            return False
        taken = 0.0
        for campaign in sharing_budget(self.campaign):
            names = {folder.name for folder in campaign.folder.glob("submissions/*/")} - self.known
            others = (Submission.read(campaign, name) for name in names)
            taken += sum(each.max_gpu_hours() for each in others if each)
        return taken > self.spare_gpu_hours + 1e-9


def claim(campaign: Campaign, submission: Submission, elements: Sequence[Element]) -> list[Element]:
    """Create the attempts. Those that another command has created first are left out."""
    won = []
    for element in elements:
        jobs = [job.model_copy(update={"submission": submission.name}) for job in element]
        for job in jobs:
            keep_script(campaign.folder, job)
        won.append(tuple(filter(campaign.claim, jobs)))
    return [element for element in won if element]


def outcome_of(job_id: str, elements: Sequence[Element]) -> Outcome:
    members = [[(job.run.id, job.attempt) for job in element] for element in elements]
    return Outcome(job_id=job_id, elements=members)


def recover(campaign: Campaign) -> None:
    """Finish what interrupted commands left in the queue.

    Recorded jobs that are still held are released. Jobs that are not on record, or that would take
    an allocation only to find nothing to run, are cancelled.
    """
    own = [
        each
        for each in read_submissions(campaign).values()
        if each.outcome and each.intent.resources and each.job_id != UNKNOWN_JOB
    ]
    # If SLURM does not answer, the next command tries again.
    with on_cluster(campaign.spec.slurm.cluster), suppress(SlurmError):
        listed = queue.read_queue({each.intent.user for each in own}) if own else {}
        pending = {job_id: row for job_id, row in listed.items() if row.state in queue.PENDING}
        for submission in own:
            if not (jobs := queue.live_jobs(listed, [submission.name])) or submission.original:
                continue
            idle = (
                _idle_elements(campaign, submission, pending) if submission.job_id in jobs else []
            )
            queue.cancel_jobs([*idle, *(jobs - {submission.job_id})])
            is_held = submission.job_id in jobs and not (submission.folder / RELEASED).exists()
            if is_held and not submission.moved_from:
                _release(submission)
                logger.info("Released job %s, which was left held.", submission.job_id)


def _idle_elements(
    campaign: Campaign, submission: Submission, among: Container[str] | None
) -> list[str]:
    """The elements whose attempts are all over, as after a cancel or a requeue."""
    return [
        submission.element_id(index)
        for index, members in enumerate(submission.outcome.elements if submission.outcome else ())
        if (among is None or submission.element_id(index) in among)
        and all(
            any((campaign.attempt(*member).folder / name).exists() for name in _OVER)
            for member in members
        )
    ]


def _refusal(array: Array) -> str:
    """What `sbatch --test-only` has against an array; empty if nothing."""
    try:
        query(
            "sbatch", "--test-only", stdin=batch_script.script(array, "hpcbench-test", Path("/tmp"))
        )
    except SlurmError as error:
        if _NO_ANSWER.search(str(error)):
            raise
        return str(error)
    return ""


def _vetted(array: Array) -> Array:
    refusal = _refusal(array.part(0, 1))
    if not refusal or _QUEUE_FULL.search(refusal):
        return array
    shape = array.resources
    nodes = counted(shape.nodes, "node")
    if shape.exclude and _NO_SUCH_NODES.search(refusal):
        logger.warning(
            "Without %s the job does not fit, so it may run there again.", ",".join(shape.exclude)
        )
        return _vetted(replace(array, resources=shape.model_copy(update={"exclude": ()})))
    # The test, unlike sbatch itself, refuses a job that only has to wait for nodes to return.
    if _NO_SUCH_NODES.search(refusal) and _nodes_are_out(array):
        logger.warning("Nodes are down or drained; jobs of %s may wait for them.", nodes)
        return array
    remedy = refusals.remedy(array.part(0, 1), refusal, lambda other: not _refusal(other))
    raise InputError(
        f"sbatch refuses jobs of {nodes} with {counted(shape.gpus_per_node, 'GPU')} and "
        f"{counted(shape.cpus_per_node, 'CPU')} each; nothing was submitted. {remedy} "
        f"sbatch said:\n{refusal}"
    )


def _nodes_are_out(array: Array) -> bool:
    partition = [f"--partition={array.slurm.partition}"] if array.slurm.partition else []
    states = "--states=down,drain,maint,reserved"
    return bool(query("sinfo", "--noheader", "--Node", states, "--format=%N", *partition).strip())


def _room_for(array: Array) -> int:
    """How many of the array's elements the queue takes now. SLURM refuses an array whole."""

    def fits(count: int) -> bool:
        refusal = _refusal(array.part(0, count))
        return not (_QUEUE_FULL.search(refusal) or (count > 1 and "job array" in refusal.lower()))

    fitting, too_many = 0, len(array.elements)
    if fits(too_many):
        return too_many
    while too_many - fitting > 1:
        middle = (fitting + too_many) // 2
        fitting, too_many = (middle, too_many) if fits(middle) else (fitting, middle)
    return fitting


def _sbatch_held(
    campaign: Campaign, submission: Submission, array: Array, function: JobFunction
) -> str:
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    folders = [
        [str(campaign.attempt(job.run.id, job.attempt).folder.absolute()) for job in element]
        for element in array.elements
    ]
    mode = min(access_mode(job) for job in array.jobs)
    restrict(submission.folder, mode)
    executor = submitit.SlurmExecutor(_plain_path(submission.folder, campaign))
    executor.update_parameters(**batch_script.parameters(array, submission.name))
    try:
        # submitit prints what it then raises.
        with (
            redirect_stderr(io.StringIO()),
            scrubbed_environment(),
            nullcontext() if array.slurm.option("export") else exporting_all(),
            writing(submission.folder),
        ):
            first = executor.map_array(function, folders, [submission.name] * len(folders))[0]
    except (FailedJobError, FailedSubmissionError) as error:
        raise SlurmError(str(error)) from None
    script = first.paths.submission_file
    restrict(script, mode)
    write_atomic(submission.folder / BATCH_SCRIPT, script.read_text(), mode=mode & 0o666)
    # submitit leaves an absolute link, on which a copy fails once the campaign has been moved.
    for link in submission.folder.glob(".submission_file_*"):
        link.unlink()
    return first.job_id.partition("_")[0]


def _plain_path(folder: Path, campaign: Campaign) -> Path:
    """`folder`, or a link to it where its path holds something like the `%j` of a log's name."""
    folder = folder.absolute()
    if _READ_AS_WRITTEN.fullmatch(str(folder)):
        return folder
    link = campaign.spec.cache_folder / "links" / folder.name
    if not _READ_AS_WRITTEN.fullmatch(str(link)):
        raise InputError(f'{campaign.folder}: SLURM misreads %, \\ and " in a path; use --out')
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(folder)
    return link


def _release(submission: Submission) -> None:
    try:
        query("scontrol", "release", str(submission.job_id))
    except SlurmError as error:
        if "already finished" not in str(error):
            raise SlurmError(
                f"job {submission.job_id} is still held; `hpcbench resubmit` releases it. {error}"
            ) from None
    (submission.folder / RELEASED).touch()
