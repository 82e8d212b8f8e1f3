"""On Linux, trades some memory for fewer page faults. THP_MEM_ALLOC_ENABLE=0 turns it all off."""

import ctypes
import gc
import os
import platform

# Large tensors then get 2 MB pages. PyTorch reads this once, at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks.

    By default it hands each back to the kernel, and every step then pays for page faults on half
    a gigabyte of fresh gradients.
    """
    if platform.libc_ver()[0] == "glibc" and os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
        trim_threshold, mmap_max = -1, -4  # from <malloc.h>
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def release_freed_memory() -> None:
    """Hand those blocks back. One run's leftovers are seldom of the sizes that the next needs."""
    gc.collect()  # a model refers to itself, so one that was dropped may still be here
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
