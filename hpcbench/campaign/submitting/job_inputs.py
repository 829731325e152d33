"""The files that jobs read: prepared models and data, or the user's program."""

import sys
from pathlib import Path

from hpcbench.errors import SettingError
from hpcbench.store.folder import JobInputs
from hpcbench.store.job import Job, Prepared
from hpcbench.store.program import combined_digest, fingerprint
from hpcbench.store.revision import revision_of
from hpcbench.workloads.preparation import prepare_workload, sample_count


def current_inputs(job: Job, cache: Path, workdir: Path) -> JobInputs:
    """The job's files as they are now. A model and its data are prepared if they are missing."""
    if not job.workload.built_in:
        files = fingerprint(job.workload, workdir)
        return JobInputs(vary=job.run.vary, program_files=files, revision=revision_of(files))
    prepared = prepare_workload(job.workload, cache, progress=sys.stderr.isatty())
    return JobInputs(vary=job.run.vary, prepared=prepared)


def check_enough_data(job: Job, inputs: JobInputs) -> None:
    """Refuse `measure.epochs` when the data has fewer samples than one step needs."""
    whole_epochs = job.measure.epochs and job.workload.built_in
    if whole_epochs and (samples := sample_count(inputs.prepared)) < job.run.global_batch:
        raise SettingError(
            "measure.epochs",
            f"the data makes {samples:,} samples, fewer than the batch of "
            f"{job.run.global_batch:,} in {job.run.id}; raise workload.data.documents",
        )


def with_inputs(job: Job, inputs: JobInputs, workdir: str) -> Job:
    """The job, ready to submit."""
    check_enough_data(job, inputs)
    files = inputs.program_files
    update = {"prepared": inputs.prepared, "program_files": files, "workdir": workdir}
    return job.model_copy(update=update | {"script_sha256": combined_digest(files)})


def content_of(inputs: JobInputs) -> tuple[object, ...]:
    """A value that is equal for inputs with the same contents, whatever their paths."""
    names = [folder.name for folder in prepared_folders(inputs.prepared)]
    return (*names, combined_digest(inputs.program_files))


def prepared_folders(prepared: Prepared) -> list[Path]:
    return [Path(folder) for folder in (prepared.model, prepared.data) if folder]
