"""`logs`: a run's output, from every node."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpcbench.campaign.tracking.evidence import find_slots, log_files
from hpcbench.campaign.tracking.tracker import pauses, read_status
from hpcbench.errors import InputError
from hpcbench.redaction import redact_text
from hpcbench.store.attempt_files import Ended
from hpcbench.store.folder import Campaign
from hpcbench.store.submissions import read_submissions
from hpcbench.store.verdict import LIVE

_FOLLOW_S = 0.5


def logs(
    folder: str | os.PathLike[str], run: str, *, attempt: int | None = None, follow: bool = False
) -> Iterator[tuple[Path, str]]:
    """The output of a run's latest attempt, or the one given: pieces of text, each with its file.

    Credentials are masked. With `follow`, new output keeps coming until the run has ended.
    """
    campaign = Campaign.open(folder)
    run_id, *others = campaign.select([run])
    if others:
        raise InputError(f"{run} matches {len(others) + 1} runs; name one, such as {run_id}")
    attempts = {each.number: each for each in campaign.attempts(run_id)}
    if not attempts:
        raise InputError(f"{run_id} has not been submitted, so it has no log")
    if not (chosen := attempts.get(attempt or max(attempts))):
        raise InputError(f"--attempt: {run_id} has attempts 1 to {max(attempts)}, not {attempt}")
    slot = find_slots(campaign, read_submissions(campaign)).get((run_id, chosen.number))
    settings = campaign.spec.model_dump(mode="json")
    with suppress(InputError):  # Its log may be all that is left of an attempt.
        settings = chosen.job().model_dump(mode="json")
    readers: dict[Path, _GrowingFile] = {}
    waits, ask_at = pauses(), 0.0
    while True:
        if follow and time.monotonic() >= ask_at:
            now = next(each for each in read_status(campaign).runs if each.run.id == run_id)
            follow = now.state in LIVE and now.attempt == chosen.number
            ask_at = time.monotonic() + next(waits)
        follow = follow and Ended.read(chosen.folder) is None
        for path in log_files(chosen, slot):
            for text in readers.setdefault(path, _GrowingFile(path)).new_text(last=not follow):
                yield path, redact_text(text, settings)
        if not follow:
            return
        time.sleep(_FOLLOW_S)


class _GrowingFile:
    """A growing file's text in whole lines, so that no credential is split between two pieces."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        self.unfinished = b""

    def new_text(self, *, last: bool) -> Iterator[str]:
        with self.path.open("rb") as stream:
            stream.seek(self.position)
            while data := stream.read(2**20):
                self.position += len(data)
                self.unfinished += data
                end = max(self.unfinished.rfind(b"\n"), self.unfinished.rfind(b"\r")) + 1
                if end:
                    yield self.unfinished[:end].decode(errors="replace")
                    self.unfinished = self.unfinished[end:]
        if last and self.unfinished:
            yield self.unfinished.decode(errors="replace")
