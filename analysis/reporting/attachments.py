"""What lies beside a report and not in it: the specs, the batch scripts, the jobs, and notes.

A report's folder is sent on with it, so these too hold only what `disclosure` allows.
"""

import io
from collections.abc import Iterator

from ruamel.yaml import YAML

from hpcbench.analysis.forecasting.next_runs import next_runs
from hpcbench.analysis.loss.remedies import remedies
from hpcbench.analysis.loss.wording import worth
from hpcbench.analysis.reporting import advice
from hpcbench.analysis.reporting.blocks import ReportDocument
from hpcbench.analysis.reporting.tables import Group, Table, TableRow, text
from hpcbench.analysis.study import Study
from hpcbench.errors import InputError
from hpcbench.spec.disclosure import shown, shown_batch_script
from hpcbench.store.folder import Campaign
from hpcbench.text import one_line

JOBS = "jobs"
_JOB_COLUMNS = {
    "source": "Source",
    "setup": "Set-up",
    "size": "Size",
    "job_id": "Job id",
    "state": "State",
    "remarks": "Reason or warnings",
}


def add_attachments(document: ReportDocument, study: Study) -> None:
    campaigns = {e.campaign.folder: e.campaign for e in study.inputs.measurements if e.campaign}
    for number, campaign in enumerate(campaigns.values(), 1):
        suffix = f"-{number}" if len(campaigns) > 1 else ""
        document.files[f"spec{suffix}.yaml"] = _spec_text(campaign)
        if scripts := _batch_scripts(study, campaign):
            document.files[f"batch-scripts{suffix}.txt"] = scripts
    fields = [text(key, heading) for key, heading in _JOB_COLUMNS.items()]
    jobs = list(_jobs(study))
    document.attached_tables[JOBS] = Table.of(fields, [Group("", jobs)])
    excluded = [job for job in jobs if job["state"] == "excluded"]
    if excluded:
        document.attach("excluded", Table.of(fields, [Group("", excluded)]))
    paragraph = [advice.paragraph(study), *advice.request_advice(study, "We request")]
    document.files["paragraph.txt"] = f"{' '.join(paragraph)}\n"
    document.files["notes.txt"] = _notes(study)


def _spec_text(campaign: Campaign) -> str:
    """The spec as YAML, without its set-up lines and the keys that have their default."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 100
    yaml.representer.sort_base_mapping_type_on_output = False
    spec = campaign.whole_spec
    values = spec.model_dump(mode="json", exclude_defaults=True, exclude={"slurm": {"setup"}})
    yaml.dump(shown(values), stream)
    return stream.getvalue()


def _batch_scripts(study: Study, campaign: Campaign) -> str:
    """What each different job asked SLURM for."""
    scripts: dict[str, None] = {}
    for each in study.inputs.measurements:
        if each.campaign is not campaign or each.attempt is None:
            continue
        try:
            script = campaign.batch_script(each.attempt.job())
        except InputError:  # Its record is lost.
            continue
        if script:
            scripts[shown_batch_script(script)] = None
    return "\n".join(scripts)


def _jobs(study: Study) -> Iterator[TableRow]:
    for series in study.series:
        for each in series.measurements:
            yield {
                "source": each.source,
                "setup": series.short_label or None,
                "size": each.size,
                "job_id": each.job_id,
                "state": "counted",
                "remarks": "; ".join(one_line(str(warning)) for warning in each.warnings) or None,
            }
    left_out = {"excluded": study.inputs.excluded, "superseded": study.inputs.superseded}
    for state, omissions in left_out.items():
        for omission in omissions:
            row = {"source": omission.source, "job_id": omission.job_id, "state": state}
            yield row | {"remarks": omission.reason}


def _notes(study: Study) -> str:
    """For the applicant: the findings with their remedies, and every setting."""
    series = study.headline
    sections = {
        "Caveats": [str(finding) for finding in study.findings],
        "What to change": [worth(series, remedy) for remedy in remedies(series)],
        "What to measure next": [advice.next_run(series, run) for run in next_runs(series)],
        "How the tables were read": list(advice.columns_read(study)),
        f"The settings of {series.label}": [
            f"{key} = {one_line(value, 200)}"
            for key, value in series.setup.traits
            if key != "slurm.setup"
        ],
    }
    parts = [
        "\n".join([heading, *(f"- {line}" for line in lines)])
        for heading, lines in sections.items()
        if lines
    ]
    return "\n\n".join(parts) + "\n"
