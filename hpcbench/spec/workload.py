"""The spec's `workload` section: what each job runs."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from hpcbench.errors import SettingError
from hpcbench.spec.output import OutputOrPreset
from hpcbench.spec.values import AnyCase, Axis, Count, Line, Section, Several, Whole

MAX_LABELS = 10_000
PROGRAM_KEYS = ("script", "module", "command", "sbatch")
"""With any of these, the workload is a user's program."""

Words = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
]
"""A command's words: a list, or one string split as a shell would, without running a shell."""

VarValue = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value),
    WithJsonSchema({"title": "text", "type": ["string", "number", "boolean"]}),
]
Tracker = Literal["wandb", "mlflow", "comet", "neptune", "clearml", "hub"]
Timing = Annotated[Literal["auto", "recorder", "wall", "output"], AnyCase]


def _offer_auto(schema: dict[str, Any]) -> None:
    """`auto` is replaced as the spec is read, except for a command, where only the run can tell."""
    schema["default"] = "auto"


class Data(Section):
    """Where the training data comes from, and how it becomes batches."""

    source: Line = "synthetic"
    """A hub id; a local text, JSONL, CSV or Parquet file, or a folder of them; or `synthetic`."""
    subset: Line | None = None
    """The hub data set's configuration, such as `mrpc`."""
    split: Line = "train"
    """The hub data set's split. In a folder, files named after it are used, if there are any."""
    documents: Count = 10_000
    """The most documents to read, from the start: rows, or the lines of a text file."""
    sample: Count | None = None
    """Keep this many of the documents read, drawn at random with `workload.seed`."""
    layout: Annotated[Literal["auto", "packed", "padded", "dynamic"], AnyCase] = "auto"
    """`packed` joins documents and cuts them every `seq_len` tokens; `padded` fills each document
    to `seq_len`; `dynamic` pads to the batch's longest. `auto` packs for `causal-lm`, else pads."""
    tokenize: Annotated[Literal["prepare", "loader"], AnyCase] = "prepare"
    """`loader` tokenizes in the loader's workers, inside the job. It cannot pack."""
    text_column: Line | None = None
    """The column of text, if its name is not obvious. Reach a nested one as `translation.en`."""
    pair_column: Line | None = None
    """For `classification` of pairs, the second text."""
    label_column: Line | None = None
    """For `classification`, the column of labels."""
    target_column: Line | None = None
    """For `seq2seq`, the text to produce."""
    labels: Axis[Line] | None = None
    """For `classification`, the labels in order, or their number if they count from 0. By default,
    those that the data set declares, or else those in the documents read."""
    eval_split: Line | None = None
    """The split for `evaluate`. By default `validation` or `test`, or else a tenth held out."""
    eval_documents: Count = 1_000
    """The most documents to evaluate on."""

    @field_validator("labels")
    @classmethod
    def _expand_label_count(cls, labels: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if labels is None or len(labels) > 1:
            return labels
        if not labels[0].isdecimal() or not 2 <= int(labels[0]) <= MAX_LABELS:
            raise ValueError(f"takes a list of labels, or their number, from 2 to {MAX_LABELS:,}")
        return tuple(map(str, range(int(labels[0]))))

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.sample and self.sample > self.documents:
            raise SettingError(
                "workload.data.sample",
                f"is drawn from the {self.documents:,} documents read; raise data.documents",
            )
        return self


class Lora(Section):
    """Train low-rank adapters through peft, and freeze the rest."""

    r: Count = 8
    """The adapters' rank."""
    alpha: Count = 16
    """The adapters' scale."""
    target_modules: Axis[Line] | None = None
    """Names of the modules to adapt, or `all-linear`. By default, peft's choice for the model."""


class Workload(Section):
    """What each job runs: a model on a built-in task, or your own program."""

    task: Annotated[Literal["causal-lm", "classification", "seq2seq"], AnyCase] = "causal-lm"
    """The kind of training."""
    model: Line = "openai-community/gpt2"
    """A hub id, a local folder, or for random weights a `config.json`."""
    tokenizer: Line | None = None
    """A hub id or a local folder. By default, the model's own."""
    config: dict[str, JsonValue] = Field(default_factory=dict)
    """Overrides of the model's config, such as `n_layer`. They imply random weights. With
    `model_type` and no `model`, they start from that architecture's defaults in transformers."""
    weights: Annotated[Literal["pretrained", "random"], AnyCase] = "pretrained"
    """Random weights need only the model's config, not its download."""
    seed: Whole = 42
    """Weights and data order are reproducible from it."""
    seq_len: Count = 128
    """Tokens per sample. Longer documents are cut, unless they are packed."""
    target_len: Count | None = None
    """For `seq2seq`, tokens per target. By default, `seq_len`."""
    data: Data = Field(default_factory=Data)
    """The data, or just its `source`."""
    engine: Annotated[Literal["loop", "trainer"], AnyCase] = "loop"
    """`loop` is hpcbench's tuned loop; `trainer` is Hugging Face Trainer with its defaults."""
    device: Annotated[Literal["auto", "cuda", "cpu", "mps"], AnyCase] = "auto"
    """On SLURM `auto` means `cuda`, which covers ROCm. With `--local` it takes the best found."""
    precision: Annotated[Literal["auto", "fp32", "tf32", "fp16", "bf16"], AnyCase] = "auto"
    """`auto` is fp16 on a GPU and fp32 on a CPU."""
    compile: bool = False
    """Use `torch.compile`. Compile time is reported apart."""
    mode: Annotated[Literal["train", "inference"], AnyCase] = "train"
    """`inference` times forward passes only."""
    parallel: Annotated[Literal["ddp", "fsdp", "hsdp"], AnyCase] = "ddp"
    """`fsdp` shards weights, gradients and optimizer state over all ranks. `hsdp` shards them
    within each node, and keeps a copy on every node."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    lora: Lora | None = None
    """Train adapters instead of all weights."""
    optimizer: Annotated[Literal["adamw", "sgd"], AnyCase] = "adamw"
    """The optimizer."""
    learning_rate: Annotated[float, Field(gt=0)] = 5e-5
    """Constant throughout the run."""
    evaluate: bool = False
    """Add an evaluation pass, after the timed window."""
    loader_workers: Whole | None = None
    """Loader processes per rank. By default they follow from `grid.cpus_per_gpu`."""
    script: Line | None = None
    """Your own Python program, started by torchrun, instead of a model. It needs no changes."""
    module: Line | None = None
    """The same, as `python -m` names it, such as `pkg.train`."""
    command: Words | None = None
    """Any command, started once per node without torchrun, instead of a model."""
    sbatch: Line | None = None
    """Your own job script, instead of a model. It runs as it is, at each size of the grid."""
    launch: Annotated[Literal["torchrun", "srun", "python"], AnyCase] = "torchrun"
    """How a `script` or `module` starts. `srun` starts one task a rank; `python` starts it once on
    each node, as happens by itself for a program that calls `mp.spawn`."""
    args: Words = ()
    """Arguments for your program. They may hold placeholders such as `{micro_batch}`."""
    vars: dict[str, VarValue] = Field(default_factory=dict)
    """Placeholders of your own, by name. `grid.vary` takes them as `workload.vars.NAME`."""
    ranks_per_replica: Count | Line | None = None
    """The ranks of your program that work on the same samples, as under tensor or pipeline
    parallelism: a number, or a product of variables such as `"{tp} * {pp}"`. A run sees it for
    itself where it can; `plan` and `tune` need it for the global batch."""
    flops_per_sample: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Your model's FLOPs for one sample, forward and backward. It replaces hpcbench's count."""
    timing: Annotated[Timing, Field(json_schema_extra=_offer_auto)] = "recorder"
    """How your program is timed. `recorder` times its steps, whether or not it has a Recorder in
    it. `auto` is `output` with `output`; for a command, its steps if any are seen, or else `wall`;
    and otherwise `recorder`."""
    output: OutputOrPreset = None
    """The figure to read from your program's output, or a preset: `megatron`, `nanogpt`,
    `torchtitan` or `tqdm`."""
    writes: Several[Line] = ()
    """Files and folders that your program may really change. Its changes to any others are
    diverted to the attempt's folder."""
    trackers: Several[Tracker] = ()
    """Those that your program may really log to; `hub` is a push to Hugging Face. The others are
    turned off."""

    @field_validator("module")
    @classmethod
    def _is_module_name(cls, module: str | None) -> str | None:
        if module and (module.endswith(".py") or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module)):
            raise ValueError("takes a dotted name such as pkg.train; a file is a workload.script")
        return module

    @field_validator("vars")
    @classmethod
    def _are_placeholders(cls, values: dict[str, str]) -> dict[str, str]:
        for name, value in values.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"{name!r} is not a name; use letters, digits and _")
            if "\0" in value:
                raise ValueError(f"{name} holds a NUL character, which no argument can")
        return values

    @model_validator(mode="before")
    @classmethod
    def _fill_implied(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        implied: dict[str, object] = {}
        if given.get("config"):
            implied["weights"] = "random"
            if isinstance(given["config"], dict) and "model_type" in given["config"]:
                implied["model"] = given["config"]["model_type"]
        if given.get("output") or given.get("command"):
            implied["timing"] = "output" if given.get("output") else "auto"
        if str(given.get("timing")).strip().lower() == "auto":
            given = {key: value for key, value in given.items() if key != "timing"}
        if isinstance(given.get("data"), str):
            given = {**given, "data": {"source": given["data"]}}
        return implied | given

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.config and self.weights == "pretrained":
            raise SettingError(
                "workload.weights", "pretrained weights do not fit a changed config; use random"
            )
        programs = [key for key in PROGRAM_KEYS if getattr(self, key)]
        if len(programs) > 1:
            first, second, *_ = programs
            raise SettingError(f"workload.{second}", f"give either {first} or {second}, not both")
        if self.built_in and (self.args or self.vars or self.timing != "recorder"):
            key = next((key for key in ("args", "vars", "output") if getattr(self, key)), "timing")
            raise SettingError(f"workload.{key}", "applies only with workload.script or command")
        if self.launch != "torchrun" and not (self.script or self.module):
            raise SettingError("workload.launch", "applies only with workload.script or module")
        for key in ("ranks_per_replica", "flops_per_sample"):
            if self.built_in and getattr(self, key):
                raise SettingError(f"workload.{key}", "applies only to a program of your own")
        if (self.timing == "output") != (self.output is not None):
            raise SettingError("workload.timing", "timing: output and workload.output go together")
        return self

    @property
    def built_in(self) -> bool:
        """Whether hpcbench trains a model, as opposed to starting the user's program."""
        return not any(getattr(self, key) for key in PROGRAM_KEYS)

    @property
    def main_file(self) -> str | None:
        """The file of which the campaign keeps a copy, for its jobs to run."""
        return self.script or self.sbatch

    @property
    def brings_its_python(self) -> bool:
        """Whether the user's own command line starts the ranks."""
        return bool(self.command or self.sbatch)

    @property
    def times_steps(self) -> bool:
        """Whether the probe looks for steps."""
        return self.timing in ("auto", "recorder")

    @property
    def requires_steps(self) -> bool:
        """Whether a run in which none is seen fails, instead of being timed as a whole."""
        return self.timing == "recorder"

    @property
    def command_line(self) -> str:
        """The command and the arguments as one text, in which to look for a placeholder."""
        return " ".join([*(self.command or ()), *self.args])

    def on(self, auto_device: str) -> Self:
        """This workload with `auto` resolved: the device, and a built-in workload's precision.

        A job script chooses its own device, which its runs then report.
        """
        device = auto_device if self.device == "auto" and not self.sbatch else self.device
        precision = self.precision
        if precision == "auto" and self.built_in:
            precision = "fp32" if device == "cpu" else "fp16"
        return self.model_copy(update={"device": device, "precision": precision})
