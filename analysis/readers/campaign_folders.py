"""A campaign folder: one measurement for each run, or the reason why there is none."""

import os
from dataclasses import replace

from hpcbench.analysis.machine import LOCAL, Machine
from hpcbench.analysis.measurements import Omission, ReadResults
from hpcbench.analysis.readers.read_options import Options
from hpcbench.analysis.readers.results import measurement_of
from hpcbench.errors import InputError
from hpcbench.spec.disclosure import shown_finding
from hpcbench.store.folder import Attempt, Campaign, counted_attempt
from hpcbench.store.identity import attempt_traits
from hpcbench.text import one_line


def read_campaign(campaign: Campaign, options: Options) -> ReadResults:
    inputs = ReadResults()
    runs = [run for run in campaign.runs if options.scaling in (None, run.scaling)]
    if not runs:
        raise InputError(f"has no {options.scaling} scaling runs; leave out --scaling")
    if campaign.manifest.local:  # It has one machine: what lies beyond its largest size is unknown.
        machine, per_node = LOCAL, max(run.gpus for run in runs)
    else:
        machine, per_node = Machine.cluster(campaign.spec.slurm), campaign.spec.slurm.gpus_per_node
    settings = campaign.spec.model_dump(mode="json")
    for run in runs:
        source = f"{one_line(campaign.spec.name)}/{run.id}"
        attempts = campaign.attempts(run.id)
        if not all(os.access(attempt.folder, os.X_OK) for attempt in attempts):
            inputs.excluded.append(Omission(source, "you have no permission to read its files"))
            continue
        latest, result = counted_attempt(attempts) or (attempts[-1] if attempts else None, None)
        inputs.superseded += [
            _omission(attempt, f"{source}/attempt-{attempt.number}")
            for attempt in attempts
            if attempt is not latest
        ]
        if latest is None or result is None:
            inputs.excluded.append(_omission(latest, source))
            continue
        try:
            found = measurement_of(result, source, attempt_traits(campaign, latest))
        except InputError as error:
            inputs.excluded.append(Omission(source, str(error), result.job_id))
            inputs.kept_out += [shown_finding(each, settings) for each in result.kept_out]
            continue
        own = [shown_finding(each, settings) for each in found.warnings]
        repeat = replace(
            found,
            machine=machine,
            per_node=per_node,
            campaign=campaign,
            attempt=latest,
            warnings=tuple(own),
        )
        inputs.measurements.append(repeat)
    return inputs


def _omission(attempt: Attempt | None, source: str) -> Omission:
    """Why an attempt is not the one that counts: its cause, without the line from its log."""
    if attempt is None:
        return Omission(source, "never submitted")
    reason, job_id = "no result yet", None
    try:
        result = attempt.result()
        if verdict := None if result and result.invalid else attempt.verdict():
            state = "never submitted" if verdict.state == "unsubmitted" else verdict.state
            cause = f" ({verdict.cause})" if verdict.cause else ""
            reason, job_id = f"{state}{cause}", verdict.job_id
        elif result:
            reason, job_id = "replaced by a later attempt", result.job_id
            measurement_of(result, source)
    except InputError as error:
        reason = str(error).replace(f"{attempt.folder}{os.sep}", "")
    return Omission(source, one_line(reason), job_id)
