"""Changes to timm's blocks that leave their weights as they are, for checkpoints that were trained so."""

from timm.models.resnet import Bottleneck
from timm.models.swin_transformer import PatchMerging, SwinTransformerBlock
from torch import Tensor, nn
from torch.nn import functional


def move_strides_to_1x1(backbone: nn.Module) -> None:
    """The original ResNet strides in a bottleneck's first convolution; timm's does in the 3x3."""
    for block in backbone.modules():
        if isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride


class _PadBeforeShift(SwinTransformerBlock):
    """timm shifts first, which makes other windows at the edges unless the map is whole windows."""

    def _attn(self, x: Tensor) -> Tensor:
        height, width = x.shape[1:3]  # of (B, h, w, C)
        padded = functional.pad(x, (0, 0, 0, -width % self.window_size[1], 0, -height % self.window_size[0]))
        return super()._attn(padded)[:, :height, :width]


def use_detection_swin(backbone: nn.Module) -> None:
    """Swin as in the detectron2 fork of Yoo et al. (arXiv 2312.08875)."""
    for block in backbone.modules():
        if isinstance(block, SwinTransformerBlock):
            block.__class__ = _PadBeforeShift  # in place, so that weight names and adaptors still fit
        if isinstance(block, SwinTransformerBlock | PatchMerging):
            for norm in block.children():
                if isinstance(norm, nn.LayerNorm):
                    norm.eps = 1e-6
