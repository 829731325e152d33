"""How often a program stops training to validate, to save, or for anything else."""

from hpcbench.files import Record


class Pause(Record):
    """One kind of pause, as far as a run saw it."""

    every_steps: float | None = None
    """The steps from one to the next. None if it was not seen to recur."""
    each_s: float = 0
    once_s: float = 0
    """What did not recur, such as a validation before the first step."""

    @property
    def per_step_s(self) -> float:
        return self.each_s / self.every_steps if self.every_steps else 0
