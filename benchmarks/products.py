"""Runs a script, and times its linear layers' matrix products: products.py SCRIPT [FLAGS]

No tuning of the code around them can go below that time, so it is the limit of a job's speed. The
last line of output is the seconds.
"""

import runpy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def timed_products() -> Iterator[list[float]]:
    """Yields a list that receives the seconds of each product, those of backward passes too."""
    seconds: list[float] = []

    def timed(kernel: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = kernel(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in ("mm", "addmm"):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
            library.impl(name, partial(timed, kernel), "CPU", with_keyset=True)
        if linear := getattr(torch.ops.mkldnn, "_linear_pointwise", None):  # support/fast calls it
            onednn = partial(timed, linear)
            stack.enter_context(patch.object(torch.ops.mkldnn, "_linear_pointwise", onednn))
        yield seconds


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
    with timed_products() as found:
        runpy.run_path(sys.argv[0], run_name="__main__")
    print(f"\n{sum(found)}")
