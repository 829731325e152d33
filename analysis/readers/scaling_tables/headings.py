"""What a table's column holds, judged by its heading and by what the user says of it."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from hpcbench.analysis.measurements import GPUS, Rate
from hpcbench.analysis.readers.read_options import AmbiguousError, Options
from hpcbench.analysis.readers.scaling_tables.numbers import MULTIPLES, SECONDS
from hpcbench.text import singular

Role = Literal[
    "size", "per node", "time", "throughput", "cores each", "scaling", "status", "setting",
    "remark", "result", "other", "figure",
]  # fmt: skip
"""A `remark` is worked out from other columns, or says nothing of the speed. A `result` is a
measurement of something else. A `figure` was named by `--column`, which did not say what it is."""
SPEEDS: tuple[Role, ...] = ("time", "throughput", "figure")

SIZES = {
    GPUS: "gpus?|gcds?",
    "devices": "devices?|accelerators?|[thnx]pus?|cards?|chips?",
    "nodes": "(?:compute )?nodes?|servers|machines|instances",
    "ranks": "(?:mpi ?)?(?:ranks?|tasks?|process(?:es)?|procs?)|world ?size|np|replicas",
    "cores": "(?:cpu )?cores?|processors?",
    "CPUs": "cpus?",
    "workers": "workers?",
    "threads": "(?:omp |openmp )?(?:num )?threads?",
}
"""Headings by unit. Of several in one table, the earliest that varies is the size."""
DEVICE_NAME = r"(?:[vapth]|gh|gb|b|l|mi|rtx ?a?)\d{1,4}[a-z]?"
_QUANTITY = "(?:n|no|nr|nb|num|number|count|total|used|alloc)"
_COUNT = (
    rf"(?:{_QUANTITY}(?: of)? ?)*(?:{DEVICE_NAME} )?(?:%s)(?: ?{_QUANTITY})*(?: {DEVICE_NAME})?"
)
_GPU_COUNT = rf"{_QUANTITY}(?: of)? {DEVICE_NAME}s?|(?:n|num )?nodes? (?:x )?(?:n|num )?gpus?"
"""As in `Number of A100s`, or `nodes x GPUs` over cells such as `2x4`."""
WORK_DONE = (
    r"^(?:total |num |n )?(?:tokens|samples|images|examples)(?: processed| seen| trained| total)?$"
)
PROBLEM = f"problem|atoms|particles|cells|elements|dofs?|mesh|grid|resolution|epochs|{WORK_DONE}"
FOLLOWS_SIZE = (
    r"\b(?:batch|batchsize|[gm]?bsz?|accum\w*|gas|learning rate|lr|dp|data parallel\w*|"
    rf"{PROBLEM}|input|tokens per step)\b|per node$"
)
"""Settings that people change along with the size."""
_WORDS: dict[Role, str] = {
    "scaling": r"^scaling(?: type| mode| kind)?$",
    "status": r"^(?:job |run )?(?:status|state|success|passed|failed|oom|rc|"
    r"(?:error|exit|return|ret) ?(?:code|status))$",
    "cores each": r"^(?:cpu |num )?(?:cpus?|cores?) per (?:gpu|rank|task|device)$",
    "remark": r"speed ?up|efficien|ideal|linear|expected|\b(?:std|stdev|stddev|sd|err|error|ci|"
    r"dev|deviation|variance|limit|timelimit|timestamp|date|created|start|end|submit|"
    r"notes?|comments?|remarks?|hosts?|hostname|nodelist|cost|eff|ratio|scalability|logs?|"
    r"links?|url)\b|"
    r"\b(?:weak|strong) scaling\b(?!.*(?:time|throughput| per ))|\bscaling factor|"
    r"(?<!per )\b(?:gpu|node|core|cpu) ?(?:hours?|hrs?|h|time)\b|"
    r"^(?:job|run|repeat|rep|repetition|replicate|trial|attempt|iteration|seed|index)?"
    r" ?(?:id|no|number)?$",
    "result": r"\b(?:mem|memory|vram|rss|maxrss|loss|accuracy|acc|top ?[15]|f1|bleu|perplexity|"
    r"[mh]fu|util\w*|power|energy)\b",
    "setting": r"\b(?:precision|dtype|amp|xla|model|param\w*|layers|hidden|case|system|machine|"
    r"cluster|partition|code|application|app|benchmark|workload|series|version|variant|config|"
    r"configuration|dataset|seq|seqlen|length|type|mode|backend|framework|strategy|method|dropout|"
    rf"optimizer|zero|[tpc]p|parallel\w*|hardware|network|interconnect)\b|{FOLLOWS_SIZE}",
}
_THROUGHPUT = (
    r"\b(?:throughput|tput|thpt|performance|perf|(?<!deep )speed|bandwidth|fps|[kmgtp]?flops?)\b|"
    r"^(?:training |processing )?rate\b"
)
_TIME = r"time\b|\b(?:elapsed|duration|latency|wall|wallclock|hh mm|mm ss|step (?:m?s|secs?))\b|^t$"
_PERIOD = "|".join(sorted((unit for unit in SECONDS if unit != "m"), key=len, reverse=True))
_EACH = re.compile(r" ?\b(?:per|on each|each) (gpu|gcd|node|core|rank|device|chip|card)\b")
_PER_DEVICE = r"(?i)[ _]?(?:/ ?|per[ _])(?:gpu|node|device)"
_INITIALS = {"T": "tokens/s", "S": "samples/s"}
_SPELLINGS = {
    r"(?<=[a-z])per(?=sec|s\b|gpu|node|day|hour)": " per ",
    r"\btps\b": "tokens per s",
    r"\btgs\b": "tokens per s per gpu",
    r"\bwps\b": "words per s",
    r"\bips\b": "images per s",
    r"\b([km]?)(?:toks?|tokens?)\b": r"\1 tokens",
    r"\bper (?:cpu|wall|wall clock) (?=s\b|sec)": "per ",
    r"\bper (gpu|node|core) (?=s\b|sec|hour)": r"per \1 per ",
    # `images_sec`, but not `time per iter (s)`.
    r"^(?!.*(?:time|latency|duration|per ))(.*\b(?:samples|tokens|images|imgs?|steps|iters)) "
    r"(s|sec)\b": r"\1 per \2",
}
"""Short and run-together ways to write a rate."""
_TIME_UNITS: dict[float | None, str] = {
    1e-6: ", in µs", 1e-3: ", in ms", 60: ", in minutes", 3600: ", in hours", 86400: ", in days",
}  # fmt: skip


@dataclass(eq=False)
class Column:
    """A column and its meaning."""

    index: int
    """Negative for a column that was worked out from others."""
    heading: str
    role: Role
    unit: str = ""
    """For a size, what it counts; for a throughput per device, that device."""
    unit_s: float | None = None
    """For a time, the seconds in its unit if the heading gives one."""
    rate: Rate | None = None
    multiple: float = 1.0
    """1,000 for a throughput in thousands."""
    named: bool = False
    """Whether `--column` or `--size-column` chose it."""
    use: str = ""
    """What it was taken for, where its role does not say."""

    @property
    def words(self) -> str:
        return words_of(self.heading)

    @property
    def is_derived(self) -> bool:
        """Whether it was worked out from other columns, and is not in the file."""
        return self.index < 0

    @property
    def is_epoch_time(self) -> bool:
        """An epoch is the same work at every size, whatever the batch does."""
        return self.role == "time" and "epoch" in self.words

    @property
    def described(self) -> str:
        """A time or a throughput, in words."""
        if self.rate is None:
            return f"the time{_TIME_UNITS.get(self.unit_s, '')}"
        use = "the throughput"
        if self.rate.work:
            use += f", in {self.rate.label}"
        if self.unit:
            use += f" per {singular(size_unit(self.unit) or '')}"
        if self.multiple != 1:
            use += f" × {self.multiple:,.0f}"
        return use


@lru_cache(maxsize=4096)
def words_of(heading: str) -> str:
    """`Samples/s` and `samples_per_s` alike become `samples per s`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", heading).casefold().replace("/", " per ")
    return " ".join(re.findall(r"[^\W_]+", spaced))


def size_unit(words: str) -> str | None:
    """`GPUs` from `number of gpus`."""
    if re.fullmatch(_GPU_COUNT, words):
        return GPUS
    return next((unit for unit, name in SIZES.items() if re.fullmatch(_COUNT % name, words)), None)


@lru_cache(maxsize=4096)
def classify(index: int, heading: str) -> Column:
    words = words_of(heading[:200])
    first, _, bracketed = map(words_of, heading[:200].partition("("))
    last_key = words_of(re.split(r"(?<=[a-z]{3})\.(?=\w)", heading[:200])[-1])  # `args.gpus`
    unit = size_unit(first if size_unit(bracketed) else last_key)  # As in `Nodes (GPUs)`.
    if unit:
        return Column(index, heading, "size", unit)
    unit = size_unit(last_key.removesuffix(" per node"))
    if unit:
        return Column(index, heading, "per node", unit)
    roles: list[Role] = [role for role, pattern in _WORDS.items() if re.search(pattern, words)]
    role = roles[0] if roles else "other"
    if role not in ("setting", "result", "other"):
        return Column(index, heading, role)
    return as_speed(index, heading) or Column(index, heading, role)


def as_speed(index: int, heading: str) -> Column | None:
    """The column as a time or a throughput, if its heading can be read as one."""
    words = words_of(re.sub(r"\b([TS])/s\b", lambda m: _INITIALS[m[1]], heading[:200]))
    for pattern, spelled_out in _SPELLINGS.items():
        words = re.sub(pattern, spelled_out, words)
    per_device = _EACH.search(words)
    device = per_device[1] if per_device else ""
    words = " ".join(_EACH.sub("", words).split())

    # `ns/day` is a rate, while `hours/ns` and `time / s` are times.
    per_period = re.search(rf"(\w+) per ({_PERIOD})\b", words)
    if per_period:
        work, period = per_period.groups()
        if SECONDS.get(work, 0) > SECONDS[period]:
            return Column(index, heading, "time", unit_s=SECONDS[work])
        if not re.search(_TIME, work) and not re.search(_THROUGHPUT, work):
            rate = _rate(heading, work, period)
            multiple = _multiple(heading, words, per_period)
            return Column(index, heading, "throughput", device, rate=rate, multiple=multiple)

    time_units = [word for word in words.split() if word in SECONDS]
    says_time = re.search(_TIME, words)
    if re.search(_THROUGHPUT, words) and (per_period or not (time_units or says_time)):
        bracketed = re.search(r"[(\[](.+?)[)\]]", heading)
        label = re.sub(_PER_DEVICE, "", bracketed[1] if bracketed else heading)
        return Column(index, heading, "throughput", device, rate=Rate(label[:30] or "throughput"))
    leads_with_unit = time_units and re.match(rf"(?:\w+ )?(?:{_PERIOD})(?: per| to |$)", words)
    if says_time or leads_with_unit:
        return Column(index, heading, "time", unit_s=_time_unit_s(words, time_units))
    return None


def _rate(heading: str, work: str, period: str) -> Rate:
    """The work keeps the heading's spelling, as `TFLOP` does, unless that is only a capital."""
    spelled = re.search(rf"(?:\w+-)?{re.escape(work)}", heading, re.IGNORECASE)
    if spelled and not spelled[0].istitle() and work != "tokens":
        work = spelled[0]
    period_s = SECONDS[period]
    if period_s == 1:
        period = "s"
    return Rate(f"{work}/{period}", work, period_s)


def _time_unit_s(words: str, units: list[str]) -> float | None:
    """The seconds in the unit of a time, if its heading gives one. `units` are those it names."""
    clock = re.search(r"\b(?:hh? mm|mm? ss)\b", words)
    if clock:
        is_hours_and_minutes = clock[0].startswith("h") and not words.endswith("ss")
        return 3600 if is_hours_and_minutes else 1
    # `min time` is the least time.
    min_means_least = "min" in units[:-1] or re.match(r"min .*time", words)
    if min_means_least and units[:1] == ["min"]:
        units = units[1:]
    return SECONDS[units[0]] if units else None


def _multiple(heading: str, words: str, rate: re.Match[str]) -> float:
    """1,000 for `k tokens/s`, `tokens/s (K)` or `tokens/s (x1000)`; not for `seq 4k`."""
    power = re.search(r"(?:[x×] ?|\()(1,?000|1e[369]|10\^[369])\b", heading)
    if power:
        return float(power[1].replace(",", "").replace("10^", "1e"))
    beside = words[: rate.start()].split()[-1:] + words[rate.end() :].split()
    multiples = {word.lower(): value for word, value in MULTIPLES.items()}
    return next((multiples[word] for word in beside if word in multiples), 1.0)


def column_of(index: int, heading: str, options: Options) -> Column:
    """The column as `--size-column` or `--column` says, or else as its heading does."""
    column = replace(classify(index, heading))  # a copy, since reading a table changes it
    meaning = _meaning(column, options.size_column)
    if meaning is not None:
        words = words_of(meaning or heading)
        unit = size_unit(words.removesuffix(" per node"))
        unit = unit or (words if re.fullmatch(r"[a-z]{2,20}s", words) else "units")
        role: Role = "per node" if meaning.endswith("per node") else "size"
        return Column(index, heading, role, unit, named=True)
    meaning = _meaning(column, options.column)
    if meaning is not None:
        speed = as_speed(index, meaning or heading)
        if meaning and not speed:
            raise AmbiguousError(
                f"--column: `{meaning}` is not a time or a throughput; write one such as "
                f"'{heading}=time (ms)' or '{heading}=samples/s'"
            )
        if speed is None and _EACH.search(words_of(heading)):  # Times are not given per device.
            speed = as_speed(index, f"throughput {heading}")
        return replace(speed or Column(index, heading, "figure"), heading=heading, named=True)
    return column


def _meaning(column: Column, flag: str | None) -> str | None:
    """What follows `=` in the flag, if it starts with the column's heading or its position."""
    if not flag:
        return None
    heading = column.heading
    is_figure = re.match(r"\W*\d", heading)  # A position must not make a heading of any row.
    for end in (len(flag), *(match.start() for match in re.finditer("=", flag))):
        name = flag[:end].strip()
        is_position = name == str(column.index + 1) and not is_figure
        has_its_words = words_of(name) and words_of(name) == words_of(heading)
        if name == heading or has_its_words or is_position:
            return flag[end + 1 :].strip()
    return None
