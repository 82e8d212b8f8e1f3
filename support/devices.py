"""Chooses the device and the precision that suit the machine."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch

from support.errors import UserError
from support.settings import MachineSettings

# On Linux, large tensors then get 2 MB pages. PyTorch reads this once, at its first allocation.
# Set it to 0 yourself to leave the allocator alone, here and in keep_freed_memory.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@dataclass(frozen=True)
class Machine:
    device: torch.device
    bf16: bool
    fp16: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    def autocast(self) -> torch.autocast:
        """Matrix products run in 16 bits inside this context. The weights stay fp32."""
        dtype = torch.float16 if self.fp16 else torch.bfloat16
        return torch.autocast(self.device.type, dtype=dtype, enabled=self.bf16 or self.fp16)

    def __str__(self) -> str:
        return f"{self.device} in {'bf16' if self.bf16 else 'fp16' if self.fp16 else 'fp32'}"


CPU = Machine(torch.device("cpu"), bf16=False)


def choose_machine(settings: MachineSettings) -> Machine:
    device = _choose_device(settings.device)
    native = has_bf16(device)
    if settings.precision == "bf16" and not native:
        raise UserError(
            f"This {device.type} device has no bf16 instructions, and emulating them is many "
            "times slower. Use --precision fp32."
        )
    if settings.precision == "fp16" and device.type != "cuda":
        raise UserError("--precision fp16 is for CUDA GPUs. Use --precision auto.")
    precision = settings.precision
    if precision == "auto":
        precision = "bf16" if native else "fp16" if device.type == "cuda" else "fp32"
    torch.manual_seed(settings.seed)
    return Machine(device, bf16=precision == "bf16", fp16=precision == "fp16")


def _choose_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *present] if torch.cuda.is_available() else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if name != "auto" and name not in present:
        raise UserError(f"--device {name} is not available. Choose from: {', '.join(present)}.")
    return torch.device(present[0] if name == "auto" else name)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return False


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
