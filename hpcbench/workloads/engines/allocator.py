"""Host memory for a CPU rank, whose tensors come from malloc."""

import ctypes
import mmap
import platform
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> bool:
    """Make glibc reuse large blocks. It would unmap each, and fault it in again the next step."""
    if platform.libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL(None)
    return bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))


def use_huge_pages(size: int) -> bool:
    """Ask for huge pages behind the next `size` bytes of the heap, where they need asking for."""
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            libc = ctypes.CDLL(None)
            libc.malloc.restype = ctypes.c_void_p
            # The block is never touched, so it costs no memory; freed, it stays in the heap.
            if block := libc.malloc(ctypes.c_size_t(size + mmap.PAGESIZE)):
                start = ctypes.c_void_p(block + -block % mmap.PAGESIZE)
                failed = libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
                libc.free(ctypes.c_void_p(block))
                return not failed
    return False
