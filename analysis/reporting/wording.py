"""Labels and findings for a reviewer, who has never seen a spec or hpcbench's classes."""

import re
from dataclasses import replace

from hpcbench.analysis.series import Family, Series
from hpcbench.analysis.study import Study
from hpcbench.findings import Finding
from hpcbench.store.identity import CHANGED
from hpcbench.text import capital

_NAMES = {
    "batch.per_device": "batch per device",
    "batch.grad_accum": "accumulation steps",
    "batch.global": "global batch",
    "seq_len": "sequence length",
    "lora.r": "LoRA rank",
    "args": "arguments",
    "parallel": "parallelism",
    "slurm.gpus_per_node": "GPUs per node",
    "slurm.gpu_type": "GPU type",
    "slurm.setup": "job set-up",
}
_OWN_NAME = re.compile(r"(?:slurm\.)?(?:vars|env|config|options)\.(.+)")
_SPEC_KEY = re.compile(r"`?\b(?:workload|batch|measure|slurm|grid)\.(?!py\b|sh\b)[a-z][\w.]*\w`?")
_INSTRUCTION = re.compile(r"Recorder|recorder\.|step\(\)|--set|" + _SPEC_KEY.pattern)


def setting_name(key: str) -> str:
    """`batch per device` for `batch.per_device`. A name that the user made up stays as it is."""
    key = key.removeprefix("workload.")
    if key in _NAMES:
        return _NAMES[key]
    if own := _OWN_NAME.fullmatch(key):
        return own[1]
    return re.sub(r"[._]", " ", re.sub(r"^(slurm|measure|grid)\.", "", key))


def plain_label(series: Series, part: str) -> str:
    """One part of a series' label. A table's headings are its author's own words."""
    if series.setup.method.is_table or part not in series.qualifiers:
        return part
    if part.startswith(CHANGED):
        return _without_keys(part).replace("=", " ")
    key, _, value = part.partition(" ")
    return f"{setting_name(key)} {value}" if value else part


def with_plain_labels(study: Study) -> Study:
    """The same study, whose series have labels without spec keys."""
    plain = {}
    for series in study.series:
        renamed = {part: plain_label(series, part) for part in series.qualifiers}
        shared = frozenset(renamed.get(part, part) for part in series.shared)
        plain[series] = replace(series, qualifiers=tuple(renamed.values()), shared=shared)
    if all(series.qualifiers == each.qualifiers for series, each in plain.items()):
        return study
    families = [Family([plain[series] for series in each.members]) for each in study.families]
    return replace(study, families=families, headline=plain[study.headline])


def for_reviewers(finding: Finding) -> str:
    """A finding as a sentence, without what it tells the applicant to do."""
    return f"{capital(without_instructions(finding.message)).rstrip('.')}."


def without_instructions(text: str) -> str:
    """Stored results may have a remedy inside their message, after a semicolon."""
    first, *others = text.split("; ")
    kept = [clause for clause in others if not _INSTRUCTION.search(clause)]
    return "; ".join([_without_keys(first), *kept])


def _without_keys(text: str) -> str:
    return _SPEC_KEY.sub(lambda found: setting_name(found[0].strip("`")), text)
