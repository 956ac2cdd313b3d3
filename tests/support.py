"""Small builders that several test files share."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.data.batching import pad_images, pad_targets
from ctaod_core.data.images import decode
from ctaod_core.data.scenes import SceneSettings, generate_scenes
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings
from ctaod_core.runtime import Runtime

ROOT = Path(__file__).resolve().parents[1]
DETR = "facebook/detr-resnet-50"
FP32 = Runtime.select("cpu", "fp32")
CLASSES = ("car", "person")
COMPARED = ("acsp", "alfnet", "cascade-rcnn", "crowddet", "iterdet", "lla")
TINY_MODEL = {
    "backbone": "resnet-mini",
    "short_side": 128,
    "pyramid_channels": 16,
    "anchor_sizes": [16, 32, 64, 128, 256],
    "proposals": 32,
    "training_proposals": 48,
    "training_regions": 32,
    "canonical_size": 96,
    "head_widths": [64, 64],
}
TINY_TRAINING = {"batch_size": 4, "optimizer": "adamw", "lr": 2e-3, "warmup_steps": 10, "pretrained": False}
SMALL_SYNTHETIC_SWEEP = [
    "--set",
    "detector.training.steps=4",
    "detector.datasets.0.scenes.images=24",
    "streams=[{name: s, dataset: {scenes: {images: 8}}, domains: [fog, clean]}]",
    "search={tau1: 2}",
    "evenly_skip=[]",
]


def scenes(images, **settings):
    return generate_scenes(SceneSettings(images=images, **settings))


def tiny_detector(backbone="resnet-mini", **changes):
    torch.manual_seed(0)
    return FasterRcnn(FasterRcnnSettings(**{**TINY_MODEL, "backbone": backbone, **changes}), CLASSES)


def tiny(architecture, classes=CLASSES, **changes):
    torch.manual_seed(0)
    kind = ARCHITECTURES[architecture]
    small = {"tower_convs": 1, "candidates": 64, "anchor_widths": [8, 12, 16, 24, 32, 40, 64, 80]}
    return kind(kind.settings_type(**kind.settings_type.known(TINY_MODEL | small) | changes), classes)


def tiny_retinanet(**changes):
    return tiny("retinanet", **changes)


def tiny_stock_detr(labels=CLASSES):
    import transformers

    torch.manual_seed(0)
    config = transformers.DetrConfig(
        backbone_config=transformers.TimmBackboneConfig(backbone="resnet18", out_indices=(1, 2, 3, 4)),
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        num_queries=20,
        dropout=0.0,
        init_std=0.3,
        id2label=dict(enumerate(labels)),
    )
    stock = transformers.DetrForObjectDetection(config).eval()
    for module in stock.model.backbone.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    return stock


def method_for(name, detector, source, runtime=FP32, seed=0, **values):
    """With whatever statistics it needs, from a few source images."""
    kind, settings = METHODS[name].statistics_kind, METHODS[name].settings_type(**values)
    statistics = kind and kind.collect(detector, source.take(range(16)), settings, runtime)
    return METHODS[name](detector, settings, Context(runtime, statistics, seed=seed))


def labelled_batch(dataset, rows):
    images = pad_images([decode(dataset.encoded(row), "scene") for row in rows])
    return images, pad_targets([dataset.objects_of(row) for row in rows], list(rows))


def write_coco(root, dataset, split="val"):
    """A dataset in COCO's own layout. Returns its annotation file."""
    (root / f"{split}2017").mkdir(parents=True)
    (root / "annotations").mkdir(exist_ok=True)
    images, annotations = [], []
    for row in range(len(dataset)):
        (root / f"{split}2017" / f"{row}.png").write_bytes(dataset.encoded(row))
        height, width = dataset.size(row)
        images.append({"id": row + 1, "file_name": f"{row}.png", "height": height, "width": width})
        own = dataset.objects_of(row)
        for (x1, y1, x2, y2), label, ignore in zip(own.xyxy, own.label, own.ignore, strict=True):
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": int(ignore)}
            annotations.append(
                {"id": len(annotations) + 1, "image_id": row + 1, "category_id": int(label) + 1, **box}
            )
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(dataset.classes)]
    path = root / "annotations" / f"instances_{split}2017.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def quiet_environment(home, **extra):
    """For processes that start Ray or MLflow: a throwaway home, loopback only, and no telemetry."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **os.environ,
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        **extra,
    }


def run(command, environment=None, *, cwd=ROOT, status=0, timeout=600):
    done = subprocess.run(
        [str(part) for part in command],
        env=environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def run_job(job, *arguments, home, status=0, timeout=600, **environment):
    """The job's JSON result."""
    command = [sys.executable, ROOT / "jobs" / f"{job}.py", "--json", *arguments]
    return json.loads(
        run(command, quiet_environment(home, **environment), status=status, timeout=timeout).stdout
    )


def run_without_ray(study, train=None):
    """Builds a study's stages in this process. `train` gives a recipe's detector, in place of training."""
    from ctaod_core.detectors.checkpoints import detector_bytes
    from ctaod_platform.stages.fitting import Fitting
    from ctaod_platform.summaries import SummaryWriter

    plan, store = study.plan, study.plan.store
    while family := study.search.take_family():
        for training in plan.missing_trainings():
            if train:
                store.write(training.model.file, detector_bytes(train(training.recipe)))
            else:
                list((fitting := Fitting(training, FP32)).steps())
                fitting.write(store)
        for stage in (*plan.missing_shards(), *plan.missing_statistics()):
            stage.build(store)
        for trial_id, result in run_family(family, plan.streams[family[0].stream], store).items():
            study.search.finish(trial_id, result)
    summary, view = SummaryWriter(study).write_report()
    return summary, view.markdown()


def run_family(trials, stream, store):
    """Each trial's result. Those that part from the others run afterwards, as the queue would have them."""
    from ctaod_platform.stages.sharing import run_together
    from ctaod_platform.stages.trials import stored_result

    groups = [trials]
    while groups:
        news = []
        run_together(groups.pop(), stream, store, news.append)
        groups += [[trial for trial in trials if trial.id in each.parted] for each in news if each.parted]
    return {trial.id: stored_result(store, trial) for trial in trials}


def planned(job, values, store, *settings):
    from ctaod_core.settings import parse_settings
    from ctaod_platform.config import apply_overrides
    from ctaod_platform.jobs import JOBS
    from ctaod_platform.store import Store

    spec = parse_settings(JOBS[job].spec_type, apply_overrides({"name": "test", **values}, settings), "")
    return JOBS[job]().plan(spec, Store(str(store)), "cpu")


def rewrite(path, text):
    """A stored JSON file, as if a job had written this."""
    from ctaod_platform.seals import sealed

    path.write_bytes(sealed(path.name, text.encode()))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
