"""Peak memory of one piece of work, free of what ran before it in the process."""

import threading
from typing import Self

import psutil
import torch

from ctaod_core.runtime import release_freed_memory

_SAMPLE_SECONDS = 0.05


class PeakMemory:
    """CUDA memory allocated, or the process's resident memory on a CPU.

    Sampling is exact with glibc, where the loops keep freed memory; elsewhere it can miss a brief peak.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stopped = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)
        self._process, self._peak_bytes = psutil.Process(), 0

    @property
    def megabytes(self) -> float:
        """So far."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) / 2**20
        if not self._stopped.is_set():
            self._sample()
        return self._peak_bytes / 2**20

    def __enter__(self) -> Self:
        release_freed_memory()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        if self._device.type != "cuda":
            self._sampler.join()

    def _keep_sampling(self) -> None:
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._sample()
        self._sample()

    def _sample(self) -> None:
        self._peak_bytes = max(self._peak_bytes, self._process.memory_info().rss)
