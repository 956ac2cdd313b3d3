"""Where and how tensor code runs: device, precision, compilation and the allocator."""

import ctypes
import gc
import math
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from ctaod_core.errors import InputError

DeviceName = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16"]

_IMAGES_TO_REPAY_COMPILING = 10_000  # an estimate: a minute or two, against some 10 ms saved on each
_GLIBC = ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    compiles: bool = False

    @classmethod
    def select(
        cls,
        device: DeviceName = "auto",
        precision: Precision = "auto",
        compiles: bool | None = None,
        images: float = math.inf,
    ) -> "Runtime":
        """By default: a GPU if there is one, bf16 if the hardware has it, and compilation on a GPU.

        `images` is how many the run will see: a short one cannot repay compiling.
        """
        if str(device) not in get_args(DeviceName):
            raise InputError(f"device is auto, cpu or cuda, not {device}; CUDA_VISIBLE_DEVICES chooses a GPU")
        if str(device) == "cuda" and not torch.cuda.is_available():
            raise InputError("a GPU was requested, but PyTorch finds none on this machine; use device=cpu")
        on_gpu = str(device) != "cpu" and torch.cuda.is_available()
        if precision == "auto":
            precision = "bf16" if _has_bf16(on_gpu) else "fp32"
        return cls(
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"),
            torch.bfloat16 if precision == "bf16" else torch.float32,
            on_gpu and images >= _IMAGES_TO_REPAY_COMPILING if compiles is None else compiles,
        )

    @property
    def has_free_shapes(self) -> bool:
        """A new shape costs an eager CPU little, and wasted arithmetic much."""
        return self.device.type == "cpu" and not self.compiles

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def describe(self) -> dict[str, str]:
        if self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        else:
            hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return {"hardware": hardware, "precision": precision, "torch": str(torch.__version__)}


def _has_bf16(on_gpu: bool) -> bool:
    # Emulated bf16 is slower than fp32, so only native support counts.
    if on_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


def keep_freed_memory() -> None:
    """Stop glibc from unmapping freed tensors: faulting their pages in again can double a CPU step."""
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    gc.collect()
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
