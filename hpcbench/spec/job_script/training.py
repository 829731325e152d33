"""Which of a script's commands trains.

It goes by launchers and names. Where several may, the job tries each in turn, and ends after the
first in which an optimizer is made.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from hpcbench.spec.job_script.steps import SHELLS, UNKNOWN, Step, base_name

MARKER = "# hpcbench: train"
"""On the line above a command, it says that this one is the training."""

PYTHON = re.compile(r"python[\d.]*")
_RANK_LAUNCHERS = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(\.commands\.launch)?|deepspeed"
    r"|composer|horovodrun|colossalai|tune|fabric"
)
_NODE_LAUNCHERS = ("srun", "mpirun", "mpiexec", "mpiexec.hydra", "horovodrun", "ssh", "pdsh")
_RUNNERS = ("uv", "poetry", "pixi", "apptainer", "singularity", "singularity_wrapper", "shifter")
_TAKES_A_VALUE = re.compile(r"-[ACJNcnopqtw]|--(nodes|nodelist|ntasks[\w-]*|cpus[\w-]*|jobid)")
_NEVER_TRAINS = re.compile(
    r"echo|printf|printenv|export|declare|local|readonly|typeset|unset|set|shopt|alias|for|read|"
    r"cd|pushd|popd|module|ml|spack|which|type|test|\[\[?|:|true|false|exit|return|shift|wait|"
    r"sleep|trap|kill|pkill|date|hostname|pwd|ls|cat|tee|grep|sed|awk|head|tail|sort|wc|cut|tr|"
    r"mkdir|touch|chmod|cp|mv|rm|ln|rsync|scp|tar|unzip|gzip|zip|find|du|df|free|ulimit|umask|git|"
    r"pip3?|curl|wget|aws|gsutil|rclone|mailx?|sendmail|sbatch|scontrol|squeue|sacct|sinfo|seff|"
    r"scancel|nvidia-smi|rocm-smi|dcgmi|wandb|huggingface-cli|hf|deactivate|source|\.|break|"
    r"continue|clear|truncate|sync|lscpu|nproc|make|tensorboard"
)
_TRAINS = re.compile(r"train|fine.?tun|(?<![a-z])(fit|sft|dpo|grpo)(?![a-z])")
_HELPS = re.compile(
    r"prep(are|roc|_|\b)|download|tokeni[sz]|upload|push|eval|convert|export|plot|merge|"
    r"(make|build|create|gen|generate|stage|split|fetch|get)_|clean|notify|monitor|check(?!p)|"
    r"report|summar|post_?proc|setup|install|(?<![a-z])test|infer|predict|sync|publish|archive"
)


@dataclass(frozen=True)
class Training:
    """The commands that may be the training, in their order. The job ends after any `certain`."""

    possible: list[Step]
    certain: list[Step]

    @property
    def starts_its_ranks(self) -> bool:
        """Whether a launcher such as torchrun starts a node's ranks, and not srun."""
        return any(map(_has_rank_launcher, self.possible))

    @property
    def reaches_other_nodes(self) -> bool:
        """False only where all that it runs is known, and none of that can."""
        steps = [step for each in self.possible for step in each.with_inner()]
        for step in steps:
            names = list(map(base_name, step.argv))
            if any(name in _NODE_LAUNCHERS or "hostfile" in name for name in names):
                return True
            is_unread = not step.inner and any(name.endswith(".sh") for name in names)
            if is_unread or step.name.startswith(UNKNOWN):
                return True
        return False


def find_training(steps: Sequence[Step], text: str = "") -> Training:
    """`text` is the script's own, in which a `MARKER` may stand."""
    marked = [step for step in steps if _is_marked(step, text)]
    if marked:
        return Training(marked, marked)
    known = [step for step in steps if _runs_a_program(step)]
    programs = _without_helpers(known)
    possible = _likely_to_train(programs)
    if not possible:
        programs = _best_guess(steps, known, programs)
        possible = _likely_to_train(programs) or programs
    # Another branch may start the same program in another way.
    names = _programs(possible)
    possible = [step for step in steps if step in possible or _runs_one_of(step, names, known)]
    return Training(possible, _certain_among(possible, known))


def _without_helpers(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if not _is_helper(step)]


def _likely_to_train(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if _is_named_so(step) or _is_launched(step)]


def _best_guess(steps: Sequence[Step], known: list[Step], programs: list[Step]) -> list[Step]:
    """For a script in which none of the `programs` has a training's name or a launcher."""
    # A project's own command, such as `mace_run`, may be the training.
    unknown = [step for step in steps if _may_be_a_program(step) and step not in known]
    others = _without_helpers(unknown)
    launched = [step for step in others if _is_launched(step)]
    distributed = [step for step in known if _has_rank_launcher(step)]
    return launched[-1:] or programs or distributed or others[-1:] or known


def _certain_among(possible: list[Step], known: list[Step]) -> list[Step]:
    certain = []
    for index, step in enumerate(possible):
        if _arguments(step) == _arguments(possible[-1]):
            certain.append(step)
        elif _is_named_so(step):
            # Of two calls of one program, the first may only prepare its data.
            later_programs = _programs(possible[index + 1 :])
            if not _runs_one_of(step, later_programs, known):
                certain.append(step)
    return certain


def until_training_ends(steps: Sequence[Step], training: Training) -> list[Step]:
    """The steps that may run. After a training in the background, those up to `wait` do."""
    last = training.certain[0] if training.certain else None
    running, awaits = [], False
    for step in steps:
        if awaits and step.name == "wait":
            break
        running.append(step)
        if step is last:
            awaits = step.command.in_background
            if not awaits:
                break
    # Another branch's training runs in place of the first.
    return running + [step for step in training.certain if step not in running]


def program_names(step: Step) -> list[str]:
    """The Python files and modules that it runs, or else the programs."""
    if step.inner:
        return [
            name for inner in find_training(step.inner).possible for name in program_names(inner)
        ]
    argv = step.argv
    for before, word in zip(["", *argv], argv, strict=False):
        is_module = before in ("-m", "--module") and not _RANK_LAUNCHERS.fullmatch(word)
        if (word.endswith(".py") and "=" not in word) or (is_module and ":" not in word):
            return [word]
    is_data = re.compile(r"^-|=|\.(?!sh$)\w+$")
    return [word for word in argv if not is_data.search(word)][:4]


def _arguments(step: Step) -> list[str]:
    """Its program and what follows, without the launcher."""
    names = program_names(step)
    start = step.argv.index(names[0]) if names and names[0] in step.argv else 0
    return step.argv[start:]


def _programs(steps: Sequence[Step]) -> list[list[str]]:
    return [program_names(step) for step in steps]


def _runs_one_of(step: Step, programs: list[list[str]], known: list[Step]) -> bool:
    return step in known and program_names(step) in programs


def _is_marked(step: Step, text: str) -> bool:
    before = text[: step.command.start].rpartition("\n")[0]
    return bool(step.argv) and before.rstrip().endswith(MARKER)


def _runs_a_program(step: Step) -> bool:
    if step.inner:
        return any(map(_runs_a_program, step.inner))
    if not _may_be_a_program(step):
        return False
    names = list(map(base_name, step.argv))
    for name, following in zip(names, [*names[1:], ""], strict=True):
        if PYTHON.fullmatch(name):
            is_query = following in ("-c", "-V", "--version") or "pip" in names or "venv" in names
            return not is_query
    has_script = any(name.endswith(".py") for name in names)
    return has_script or _has_rank_launcher(step) or _is_named_so(step)


def _may_be_a_program(step: Step) -> bool:
    if not step.argv or _NEVER_TRAINS.fullmatch(step.name):
        return False
    if step.name in ("conda", "mamba", "micromamba", *_RUNNERS[:3]):
        return "run" in step.argv
    if step.name in ("srun", "exec", "env", "time", *SHELLS):
        if step.inner:
            return any(map(_may_be_a_program, step.inner))
        words = [
            word
            for before, word in pairwise(step.argv)
            if re.match(r"[^-\d]", word) and not _TAKES_A_VALUE.fullmatch(before)
        ]
        return bool(words) and not _NEVER_TRAINS.fullmatch(base_name(words[0]))
    return True


def _has_rank_launcher(step: Step) -> bool:
    if step.inner:
        return any(map(_has_rank_launcher, step.inner))
    if not _may_be_a_program(step):
        return False
    for word in step.argv:
        if word.endswith(".py"):
            break
        if _RANK_LAUNCHERS.fullmatch(base_name(word)):
            return not {"config", "env"} & set(step.argv[1:2])
    return False


def _is_launched(step: Step) -> bool:
    steps = list(step.with_inner())
    names = (base_name(word) for each in steps for word in each.argv)
    return _has_rank_launcher(step) or any(name in _NODE_LAUNCHERS for name in names)


def _is_helper(step: Step) -> bool:
    names = [base_name(name).lower() for name in program_names(step)]
    return any(_HELPS.search(name) for name in names) and not _is_named_so(step)


def _is_named_so(step: Step) -> bool:
    for name in program_names(step):
        name = base_name(name).lower()
        # `train_and_eval.py` trains; `prepare_train_set.py` and `train_tokenizer.py` do not.
        trains, helps = _TRAINS.search(name), _HELPS.search(name)
        if trains and not (helps and (helps.start() < trains.start() or "token" in helps[0])):
            return True
    return False
