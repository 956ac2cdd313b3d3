"""Running a detector on a batch of mixed sizes without computing on its padding.

A landscape and a portrait image pad each other to a square, half of which is then empty.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import batched
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from ctaod_core.data.batching import canvas_for
from ctaod_core.data.records import Images
from ctaod_core.runtime import Runtime

_GROUP_PIXELS = 1_000_000  # more at once is no faster: its feature maps leave the processor's cache


def unpadded[Result](
    function: Callable[..., Result], runtime: Runtime, images: Images, *others: Any
) -> Result:
    """`function(images, *others)`. All tensors are (B, ...), and zeros mark a result's empty slots."""
    if not runtime.has_free_shapes:
        return function(images, *others)
    slots = defaultdict(list)
    for slot, size in enumerate(images.sizes.tolist()):
        slots[canvas_for([size])].append(slot)
    order, results = [], []
    for (height, width), own in slots.items():
        for group in map(list, batched(own, max(_GROUP_PIXELS // (height * width), 1))):
            pixels = images.pixels.permute(0, 2, 3, 1)[group, :height, :width].permute(0, 3, 1, 2)
            results.append(
                function(Images(pixels, images.sizes[group]), *tree_map(itemgetter(group), others))
            )
            order += group
    if len(results) == 1:
        return results[0]
    back = torch.tensor(order).argsort()

    def joined(*parts: Tensor) -> Tensor:
        # A tiny image can have fewer regions than the others.
        most = max(part.shape[1] for part in parts)
        filled = [
            functional.pad(part, (0, 0) * (part.ndim - 2) + (0, most - part.shape[1])) for part in parts
        ]
        return torch.cat(filled)[back]

    result: Result = tree_map(joined, *results)
    return result
