"""On Linux, trades some memory for fewer page faults. THP_MEM_ALLOC_ENABLE=0 turns it all off."""

import ctypes
import os
import platform

# Large tensors then get 2 MB pages. PyTorch reads this once, at its first allocation.
_IS_ON = os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1") == "1"
_GLIBC = ctypes.CDLL(None) if _IS_ON and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks.

    By default it hands each back to the kernel, and every step then pays for page faults on half
    a gigabyte of fresh gradients.
    """
    if _GLIBC:
        trim_threshold, mmap_max = -1, -4  # from <malloc.h>
        _GLIBC.mallopt(mmap_max, 0)
        _GLIBC.mallopt(trim_threshold, 2**31 - 1)


def release_freed_memory() -> None:
    """Hand those blocks back, before a job that needs other sizes. Else the heap creeps up."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
