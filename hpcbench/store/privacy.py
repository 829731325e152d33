"""Who may read the files that hold a spec's text."""

import stat
from pathlib import Path

from pydantic import BaseModel

from hpcbench.redaction import credentials
from hpcbench.spec.disclosure import shown

_WITH_FREE_TEXT = {"spec", "workload", "slurm", "overrides"}


def access_mode(record: BaseModel) -> int:
    """The most that a folder of this record may allow. The umask may take more away.

    Text that a document would hide may be a credential, so it is kept within the group, which is
    how colleagues share a project's folder. One that is recognised is for its owner alone.
    """
    settings = record.model_dump(mode="json", include=_WITH_FREE_TEXT, exclude_defaults=True)
    if any(credentials(settings)):
        return 0o700
    return 0o777 if shown(settings) == settings else 0o770


def restrict(path: Path, mode: int) -> None:
    """Take from a file or folder of hpcbench's own the permissions that `mode` lacks."""
    present = stat.S_IMODE(path.stat().st_mode)
    excess = present & 0o777 & ~mode
    if excess:
        path.chmod(present & ~excess)
