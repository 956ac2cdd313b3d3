"""The baseline's adaptation: the paper's method as a competent user would write it, with our defaults."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ctaod_core.adaptation.alignment import FeatureAlignment
from ctaod_core.adaptation.methods.align import AlignSettings
from ctaod_core.adaptation.statistics import SourceStatistics
from stock import Boxes, Stock

_DEFAULTS = AlignSettings()


class Source(NamedTuple):
    """Computed once and cached, so that no run inverts a covariance."""

    image_means: list[Tensor]
    image_precisions: list[Tensor]
    class_means: Tensor
    class_precisions: Tensor
    has_class: Tensor

    @classmethod
    def of(cls, statistics: SourceStatistics) -> "Source":
        alignment: Any = FeatureAlignment(statistics, _DEFAULTS)
        *levels, classes = (each.source for each in (*alignment.levels, alignment.classes))
        return cls(
            [level.mean for level in levels],
            [level.whitening @ level.whitening.T for level in levels],
            classes.mean,
            torch.stack([each @ each.T for each in classes.whitening]),
            alignment.has_source,
        )


def _adaptor(inputs: int, outputs: int, random: torch.Generator, *, on_maps: bool) -> nn.Sequential:
    hidden, bound = max(inputs // _DEFAULTS.r, 1), 1 / math.sqrt(inputs)
    down, up = (
        nn.Conv2d(*sizes, 1) if on_maps else nn.Linear(*sizes)
        for sizes in ((inputs, hidden), (hidden, outputs))
    )
    for parameter in (*down.parameters(), *up.parameters()):
        nn.init.zeros_(parameter)
    nn.init.uniform_(down.weight, -bound, bound, random)
    return nn.Sequential(nn.Identity() if on_maps else nn.LayerNorm(inputs), down, nn.ReLU(), up)


def _attach(first: nn.Module, last: nn.Module, adaptor: nn.Module) -> None:
    """Beside the layers from `first` to `last`."""
    given: list[Tensor] = []
    first.register_forward_pre_hook(lambda module, inputs: given.append(inputs[0]))
    last.register_forward_hook(lambda module, inputs, output: output + adaptor(given.pop()))


def _with_adaptors(body: nn.Module) -> nn.ModuleList:
    adaptors, random = nn.ModuleList(), torch.Generator().manual_seed(0)
    blocks: list[Any] = list(body.modules())
    for block in blocks:
        if hasattr(block, "conv2"):
            conv, norm = (block.conv3, block.bn3) if hasattr(block, "conv3") else (block.conv2, block.bn2)
            adaptors.append(_adaptor(conv.in_channels, conv.out_channels, random, on_maps=True))
            _attach(conv, norm, adaptors[-1])
        elif hasattr(block, "mlp"):
            width = block.mlp.fc1.in_features
            adaptors.append(_adaptor(width, width, random, on_maps=False))
            _attach(block.norm2, block.mlp, adaptors[-1])
    return adaptors


class PlainLoop:
    """By default it updates on every batch. With a `gap`, only as `tau1` and `tau2` allow."""

    def __init__(
        self, stock: Stock, source: Source, gap: float | None = None, tau1: float = 0, tau2: float = 0
    ) -> None:
        stock.model.requires_grad_(False)
        self._stock, self._source, self._gap, self._taus = stock, source, gap, (tau1, tau2)
        self.adaptors = _with_adaptors(stock.body).to(source.class_means.device)
        self._optimizer = torch.optim.SGD(
            self.adaptors.parameters(), _DEFAULTS.lr, _DEFAULTS.momentum, weight_decay=_DEFAULTS.weight_decay
        )
        self._image_means, self._class_means = list(source.image_means), source.class_means.clone()
        self._seen = torch.zeros_like(source.has_class, dtype=torch.int64)
        self._loss_mean, self.updates = gap or 0.0, 0

    def step(self, images: list[Tensor], *, bf16: bool = False) -> tuple[Boxes, float]:
        """The detections, and the image loss."""
        source, rate = self._source, _DEFAULTS.ema_rate
        with torch.autocast(images[0].device.type, torch.bfloat16, enabled=bf16):
            found, seen = self._stock.run(images)
        image_loss = source.class_means.new_zeros(())
        for level, (maps, stride) in enumerate(zip(seen.maps, seen.strides, strict=True)):
            pooled = [
                own[:, : math.ceil(height / stride), : math.ceil(width / stride)].float().mean((1, 2))
                for own, (height, width) in zip(maps, seen.sizes, strict=True)
            ]
            mean = self._image_means[level].lerp(torch.stack(pooled).mean(0), rate)
            offset, self._image_means[level] = mean - source.image_means[level], mean.detach()
            image_loss = image_loss + 0.5 * offset @ source.image_precisions[level] @ offset

        confident = seen.probabilities[:, -1] < 0.5
        features, labels = seen.features[confident].float(), seen.probabilities[confident, :-1].argmax(-1)
        self._seen += labels.bincount(minlength=len(self._seen))
        loss = image_loss
        for label in labels.unique().tolist():
            mean = self._class_means[label].clone().lerp(features[labels == label].mean(0), rate)
            offset, self._class_means[label] = mean - source.class_means[label], mean.detach()
            weight = ((self._seen.max() / self._seen[label]).log() + 0.01) * source.has_class[label]
            loss = loss + weight * 0.5 * offset @ source.class_precisions[label] @ offset

        if self._is_due(image_loss.item()):
            self._optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.adaptors.parameters(), 1)
            self._optimizer.step()
            self.updates += 1
        return [{name: values.detach() for name, values in each.items()} for each in found], image_loss.item()

    def _is_due(self, loss: float) -> bool:
        if self._gap is None:
            return True
        mean, self._loss_mean = self._loss_mean, max(0.99 * self._loss_mean + 0.01 * loss, self._gap)
        return loss / self._gap > self._taus[0] or loss / mean > self._taus[1]
