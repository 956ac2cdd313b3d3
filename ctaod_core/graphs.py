"""CUDA graphs: a step's hundreds of kernels are launched as one, so that the GPU does not wait for Python."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ctaod_core.data.records import Images

_MOST_GRAPHS = 512  # a batch of any further shape runs eagerly

log = logging.getLogger(__name__)


class _Graph(NamedTuple):
    kernels: torch.cuda.CUDAGraph
    outputs: Any

    def replay(self) -> Any:
        self.kernels.replay()
        # The graphs share their memory, so the next replay of any of them overwrites these.
        return tree_map_only(Tensor, Tensor.clone, self.outputs)


class Graphs:
    """Those of one method, for each shape of batch that it has met while `recording`."""

    def __init__(self, device: torch.device, *, allowed: bool = True) -> None:
        self.is_enabled = allowed and device.type == "cuda"
        self._is_recording = False
        self._recorded: dict[object, tuple[Images, list[_Graph]]] = {}
        if self.is_enabled:
            self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
            self._pixels = torch.empty(0, dtype=torch.uint8, device=device)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Recording also runs each `learn`, so the caller restores its state afterwards."""
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def run[Seen, Learnt](
        self, images: Images, look: Callable[[Images], Seen], learn: Callable[[Seen], Learnt]
    ) -> tuple[Seen, Callable[[], Learnt]]:
        """What `look` saw, and a function that runs `learn` on it: at most once, before the next batch.

        `look` changes no state. Neither may read a tensor on the host.
        """
        key = look, torch.is_grad_enabled(), images.pixels.shape
        if self._is_recording and self.is_enabled and key not in self._recorded:
            self._try_to_record(key, images, [look, learn] if torch.is_grad_enabled() else [look])
        if key not in self._recorded:
            return (seen := look(images)), partial(learn, seen)
        inputs, graphs = self._recorded[key]
        for field, values in zip(inputs, images, strict=True):
            field.copy_(values)
        seen = graphs[0].replay()
        return seen, graphs[1].replay if len(graphs) > 1 else partial(learn, seen)

    def give_up(self, reason: str) -> None:
        log.warning("Not using CUDA graphs: %s", reason)
        self.is_enabled, self._recorded = False, {}

    def _try_to_record(self, key: object, images: Images, functions: list[Callable[[Any], Any]]) -> None:
        if len(self._recorded) == _MOST_GRAPHS:
            return
        inputs, graphs = self._inputs_like(images), []
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # Libraries choose, compile and load their kernels on first use, which a graph cannot hold.
            value: Any = inputs
            for function in functions:
                value = function(value)
            value = inputs
            torch.cuda.empty_cache()
            try:
                for function in functions:
                    kernels = torch.cuda.CUDAGraph()
                    # The loader's threads pin memory meanwhile.
                    kernels.capture_begin(self._pool, capture_error_mode="thread_local")
                    try:
                        value = function(value)
                    finally:
                        kernels.capture_end()
                    graphs.append(_Graph(kernels, tree_map_only(Tensor, Tensor.detach, value)))
                self._recorded[key] = inputs, graphs
            except RuntimeError as error:  # It waited for the device, or the graphs' memory ran out.
                self.give_up(str(error).splitlines()[0])
        torch.cuda.current_stream().wait_stream(self._stream)

    def _inputs_like(self, images: Images) -> Images:
        """All shapes read from one buffer. One that is outgrown stays with its graphs."""
        batch, channels, height, width = images.pixels.shape
        if len(self._pixels) < (count := images.pixels.numel()):
            self._pixels = self._pixels.new_empty(2 * count)
        pixels = self._pixels[:count].view(batch, height, width, channels).permute(0, 3, 1, 2)
        return Images(pixels.copy_(images.pixels), images.sizes.clone())
