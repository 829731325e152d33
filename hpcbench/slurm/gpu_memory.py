"""A GPU's memory from its name, since SLURM does not report it."""

import re
from itertools import pairwise

_GIGABYTES = {
    11: "1080ti|2080ti",
    12: "p100",
    16: "v100|t4|a4000",
    24: "a10|a10g|a30|l4|a5000|3090|4090",
    32: "v100s|mi100",
    40: "a100",
    48: "a40|l40|l40s|a6000|6000ada",
    64: "mi210|mi250x?",
    80: "h100",
    96: "gh200",
    128: "mi300a",
    141: "h200",
    180: "b200|gb200",
    192: "mi300x",
}
"""Of a model that comes in several sizes, the smallest. Of an MI250, one die."""


def gpu_memory_of(name: str) -> str | None:
    """As `slurm.gpu_memory`, for a GRES type: `h100`, `a100_80gb`, `1g.10gb`."""
    words = re.split(r"[^a-z0-9]+", name.lower())
    sizes = re.findall(r"\b(\d\d+|\d(?=gb))gb?\b", " ".join(words))
    if sizes and "gh200" not in words:  # a GH200's name gives its host's memory: gh200_480gb
        return f"{sizes[-1]}G"
    words += ["".join(pair) for pair in pairwise(words)]  # rtx_2080_ti
    for gigabytes, models in reversed(_GIGABYTES.items()):
        if any(re.fullmatch(rf"(tesla|[rg]tx)?({models})(sxm\d?|pcie|nvl)?", w) for w in words):
            return f"{gigabytes}G"
    return None
