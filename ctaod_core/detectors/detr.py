"""DETR from transformers (Carion et al., arXiv 2005.12872). Its regions are the decoder's queries."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.data.records import Detections, DetectorOutput, FeatureMap, Images, Regions, Targets
from ctaod_core.detectors import boxes
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.precision import Float32Linear
from ctaod_core.detectors.sampling import assign
from ctaod_core.detectors.stock import DETR_FAMILY, StockDetr
from ctaod_core.errors import InputError


class Detr(Detector):
    """Feature maps are the backbone's stages and the encoder's output."""

    def __init__(self, stock: Any) -> None:
        """`stock` is a `transformers.DetrForObjectDetection`, whose layers this detector shares."""
        self.config = stock.config
        super().__init__(
            [self.config.id2label[label] for label in range(self.config.num_labels)], short_side=800
        )
        self.model: Any = stock.model
        self.classifier = Float32Linear.sharing(stock.class_labels_classifier)
        first, second, third = map(Float32Linear.sharing, stock.bbox_predictor.layers)
        self.regressor = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third, nn.Sigmoid())
        self.eval()

    @property
    def backbone(self) -> nn.Module:
        return self.model.backbone.model

    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        model, pixels = self.model, self.normalised(images)
        stages = self.backbone(pixels)
        maps = [
            FeatureMap(stage, images.mask(stage.shape[2], stage.shape[3], pixels.shape[2] // stage.shape[2]))
            for stage in (stages["feature_maps"] if isinstance(stages, dict) else stages)
        ]
        top, mask = maps[-1]
        positions = model.position_embedding(
            shape=top.shape, device=top.device, dtype=torch.float32, mask=mask[:, 0]
        )
        positions = positions.flatten(2).transpose(1, 2)  # (B, h * w, D)
        # transformers passes a four-dimensional mask on as it is; it would inspect a flat one on the host.
        padding = torch.where(mask.flatten(1), 0.0, -torch.inf)[:, None, None]
        memory = model.encoder(
            inputs_embeds=model.input_projection(top).flatten(2).transpose(1, 2),
            attention_mask=padding,
            spatial_position_embeddings=positions,
        ).last_hidden_state
        queries = model.query_position_embeddings.weight.expand(top.shape[0], -1, -1)
        features = model.decoder(
            inputs_embeds=torch.zeros_like(queries),
            spatial_position_embeddings=positions,
            object_queries_position_embeddings=queries,
            encoder_hidden_states=memory,
            encoder_attention_mask=padding,
        ).last_hidden_state
        maps.append(FeatureMap(memory.transpose(1, 2).unflatten(2, top.shape[2:]), mask))

        logits, centres = self.classifier(features), self.regressor(features)
        xyxy = boxes.from_centres(centres.detach()) * images.extent()[:, None]
        valid = torch.ones_like(logits[..., 0], dtype=torch.bool)
        regions = Regions(xyxy, features, logits.detach().softmax(-1), centres.detach(), valid)
        losses = {} if targets is None else self._losses(images, regions, logits, centres, targets)
        return DetectorOutput(maps, regions, losses, {})

    def detect(self, images: Images, regions: Regions) -> Detections:
        scores, labels = regions.probabilities[..., :-1].max(-1)
        scores, order = scores.sort(descending=True, stable=True)
        valid = scores > 0  # false where the model has produced NaN
        return Detections(boxes.pick(regions.xyxy, order), boxes.pick(labels, order), scores, valid)

    def object_features(
        self, images: Images, output: DetectorOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """An object's feature is that of the query which the training loss would match to it."""
        matched, query = self._match(images, output.regions, targets).max(2)
        return boxes.pick(output.regions.features, query), matched

    @torch.no_grad()
    def _match(self, images: Images, regions: Regions, targets: Targets) -> Tensor:
        """(B, N, R) bool: the Hungarian matching of objects to queries. It runs on the host."""
        from scipy.optimize import linear_sum_assignment

        wanted = (targets.xyxy / images.extent()[:, None])[:, :, None]
        found = regions.regression[:, None]
        cost = (
            (
                self.config.bbox_cost * (boxes.to_centres(wanted) - found).abs().sum(-1)
                - self.config.giou_cost * boxes.generalized_iou(wanted, boxes.from_centres(found))
                - self.config.class_cost * boxes.pick(regions.probabilities.transpose(1, 2), targets.labels)
            )
            .cpu()
            .nan_to_num()
        )  # a model that has diverged gets a NaN loss, not SciPy's error
        pairs = torch.zeros_like(cost, dtype=torch.bool)
        for image, is_object in enumerate(targets.is_object().cpu()):
            slots = is_object.nonzero()[:, 0]
            rows, queries = linear_sum_assignment(cost[image, slots])
            pairs[image, slots[rows], queries] = True
        return pairs.to(regions.xyxy.device)

    def _losses(
        self, images: Images, regions: Regions, logits: Tensor, centres: Tensor, targets: Targets
    ) -> dict[str, Tensor]:
        matched, slot = self._match(images, regions, targets).max(1)  # (B, R)
        labels = torch.where(matched, boxes.pick(targets.labels, slot), len(self.classes))
        wanted = boxes.pick(targets.xyxy, slot) / images.extent()[:, None]
        # No overlap reaches 2, so only the queries inside ignore regions are not background.
        background = assign(regions.xyxy, regions.valid, targets, low=2, high=2).negative
        class_weights = torch.where(matched, 1.0, self.config.eos_coefficient * background)
        class_shares = class_weights / class_weights.sum(1, keepdim=True).clamp(min=1e-6)
        box_shares = matched / matched.sum(1, keepdim=True).clamp(min=1)
        distance = (centres - boxes.to_centres(wanted)).abs().sum(-1)
        overlap = boxes.generalized_iou(boxes.from_centres(centres), wanted)
        return {
            "class": functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
            * class_shares,
            "box": self.config.bbox_loss_coefficient * distance * box_shares,
            "box_overlap": self.config.giou_loss_coefficient * (1 - overlap) * box_shares,
        }


def load_detr(folder: Path) -> Detector:
    """DETR or one of its family, from a folder that `save_pretrained` wrote."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its loading report only repeats the errors below
    transformers.logging.disable_progress_bar()
    try:
        kind = transformers.PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
        if kind not in ("detr", *DETR_FAMILY):
            raise ValueError(f"its model type is '{kind}', not detr, {', '.join(DETR_FAMILY)}")
        loaded: Any = transformers.AutoModelForObjectDetection.from_pretrained(
            folder,
            trust_remote_code=False,
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # transformers, safetensors and json each raise their own
        raise InputError(f"{folder}: cannot load a DETR from this folder: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    stock, report = loaded
    unused = [key for key in report["unexpected_keys"] if not key.endswith("num_batches_tracked")]
    wrong = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"]), *unused])
    if wrong:
        raise InputError(
            f"{folder}: {len(wrong)} weights are missing, unused or of the wrong shape for its config.json, "
            f"such as {wrong[0]}"
        )
    return Detr(stock) if kind == "detr" else StockDetr(stock)
