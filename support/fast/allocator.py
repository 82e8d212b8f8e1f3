"""On Linux, trades some memory for fewer page faults. THP_MEM_ALLOC_ENABLE=0 turns it all off."""

import ctypes
import os
import platform
import sys
import time

import psutil

# Large tensors then get 2 MB pages. PyTorch reads this once, at its first allocation.
_IS_ON = os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1") == "1"
# Elsewhere libc_ver opens Python's own executable, which the Microsoft Store's does not allow.
_HAS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
_GLIBC = ctypes.CDLL(None) if _IS_ON and _HAS_GLIBC else None
_released_at = -float("inf")
_LEFT_ALONE = 5e9  # bytes. Below this, handing back costs seconds and does not lower the peak.


def keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks.

    By default it hands each back to the kernel, and every step then pays for page faults on half
    a gigabyte of fresh gradients.
    """
    if _GLIBC:
        trim_threshold, mmap_max = -1, -4  # from <malloc.h>
        _GLIBC.mallopt(mmap_max, 0)
        _GLIBC.mallopt(trim_threshold, 2**31 - 1)


def release_freed_memory(unless_within: float = 0) -> None:
    """Hand those blocks back, before a job that needs other sizes. Else the heap creeps up.

    Fetching them again takes time, so a frequent caller says how many seconds must lie between.
    """
    global _released_at
    is_due = time.monotonic() - _released_at >= unless_within
    if _GLIBC and is_due and psutil.Process().memory_info().rss >= _LEFT_ALONE:
        _GLIBC.malloc_trim(0)
        _released_at = time.monotonic()
