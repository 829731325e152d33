"""Matrix products that do not pass through torch's dispatcher, and so cannot be counted.

Triton kernels and extensions such as Transformer Engine's are launched directly. A count without
them would be too low, so it is given up where one is seen.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.autograd.function import BackwardCFunction

_MULTIPLIES = re.compile(r"(?i)attn|attention|linear|matmul|gemm|mlp|conv\d|scan|graphed")


@contextmanager
def watching_triton(found: Callable[[str], None]) -> Iterator[None]:
    """Report each Triton kernel with a matrix product that is launched in the block."""
    kernel_type = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)
    if kernel_type is None:
        yield
        return
    run = kernel_type.run

    def watched_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if re.search(r"\.dot(_scaled)?\(", getattr(kernel, "src", "")):
            found(f"the Triton kernel {getattr(kernel, '__name__', '')}")
        return run(kernel, *args, **kwargs)

    kernel_type.run = watched_run
    try:
        yield
    finally:
        kernel_type.run = run


def watch_functions(
    roots: Iterable[Any], counted: Callable[[], int], found: Callable[[str], None]
) -> None:
    """Report each `autograd.Function` that is named for a product, and in which none is counted."""
    waiting, seen = [getattr(root, "grad_fn", None) for root in roots], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if isinstance(node, BackwardCFunction) and _MULTIPLIES.search(type(node).__name__):
            _watch(node, counted, found)


def _watch(node: Any, counted: Callable[[], int], found: Callable[[str], None]) -> None:
    name, before = type(node).__name__.removesuffix("Backward"), [0]

    def note(*_: Any) -> None:
        before[0] = counted()

    def compare(*_: Any) -> None:
        if counted() == before[0]:
            found(f"the kernels of {name}")

    node.register_prehook(note)
    node.register_hook(compare)
