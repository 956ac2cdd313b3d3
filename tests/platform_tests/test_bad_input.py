"""Bad input exits with 2 and one message, before Ray starts."""

import shutil

import pytest
import torch

from ctaod_platform.config import apply_overrides, read_config
from support import SMALL_SYNTHETIC_SWEEP


@pytest.fixture
def refusal(refusal, workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("Ray was started"))

    def message(*settings, config=workspace / "sweep.yaml", command=None):
        command = command or ["run", "sweep_skip", "--config", config]
        return refusal(*command, "--store", tmp_path / "store", *(["--set", *settings] if settings else []))

    return message


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("search.tua1=[1]", "unknown setting 'tua1'; did you mean 'tau1'?"),
        ("method.lrr=0.1", "did you mean 'lr'?"),
        ("run.batchsize=2", "did you mean 'batch_size'?"),
        ("tau1=2", "search.tau1"),
        ("search.tau1=[1,-2]", "tau1: Input should be greater than or equal to 0"),
        ("search.tau1=[nan]", "tau1"),
        ("search.tau1=[]", "search.tau1"),
        ("search.tau1={low: 1, high: 5}", "sampler=tpe"),
        ("method.tau1=3", "in both `method` and `search`"),
        ("method.preset=papr", "preset"),
        ("method.while_skipping=pause", "never resume"),
        ("streams.0.domains=[fgo]", "unknown corruption 'fgo'; did you mean 'fog'?"),
        ("streams.0.domains=[fog,{name: fog, severity: 1}]", "two domains are named 'fog'"),
        ("streams.0.dataset=coco/val2017", "no labelled objects"),
        ("source=coco/val2017", "a source needs labels"),
        ("streams.0.domains=[{name: fog, dataset: coco, severity: 2}]", "name its `corruption`"),
        ("detector=jobs/configs/table1_coco.yaml", "has no `detector`"),
        ("streams.3.name=x", "no position in a list of 1"),
        ("streams.0.dataset=nowhere", "missing datasets"),
        ("source=null", "`source`"),
        ("detector=gone.pth", "gone.pth: no such weights file"),
        ("detector=fasterrcnn_resnet50", "did you mean 'fasterrcnn_resnet50_fpn'?"),
        ("resources.cpus_per_trial=4096", "no node has over"),
        ("seeds", "key=value"),
    ],
)
def test_a_wrong_setting(refusal, setting, expected):
    assert expected in refusal(setting)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_an_absent_gpu(refusal):
    assert "has no GPU" in refusal("resources.device=cuda")
    adapt = ["adapt", "--detector", "x", "--target", "y", "--method", "direct"]
    assert "GPU was requested" in refusal("device=cuda", command=adapt)


def test_an_empty_dataset(refusal, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "the dataset is empty" in refusal(f"streams.0.dataset={tmp_path / 'empty'}")


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_missing_or_broken_image(refusal, workspace, tmp_path, split):
    shutil.copytree(workspace / "coco", tmp_path / "coco")
    image = tmp_path / "coco" / f"{split}2017" / "17.png"
    image.write_bytes(image.read_bytes()[:500])
    assert f"{image}: cannot decode" in refusal(f"data_root={tmp_path}")
    image.unlink()
    assert f"images are missing, such as {image}" in refusal(f"data_root={tmp_path}")


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [("mixer_s32_224", "backbone 'mixer_s32_224'"), ("test_convnext", "cannot adapt")],
)
def test_a_backbone_that_cannot_serve_fails_before_it_is_trained(refusal, backbone, expected):
    settings = *SMALL_SYNTHETIC_SWEEP[1:], f"detector.model.backbone={backbone}"
    assert expected in refusal(*settings, command=["run", "sweep_skip"])


def test_workers_that_cannot_share_the_batch(refusal):
    assert "training_workers is 4096" in refusal(
        "resources.training_workers=4096", command=["run", "train_source"]
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "holds none"),
        ("search: [1, 2\nname: x", "line 2"),
        ("name: a\nname: b", "duplicate key"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "[" * 5000, "not valid YAML"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "over the limit",
        ),
    ],
    ids=["empty", "syntax", "duplicate", "code", "deep", "aliases"],
)
def test_a_broken_config(refusal, tmp_path, text, expected):
    (tmp_path / "broken.yaml").write_text(text)
    message = refusal(config=tmp_path / "broken.yaml")
    assert "broken.yaml" in message and expected in message


def test_a_config_saved_on_windows_and_an_override_of_one_alias(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &x {lr: 1e-3}\n\nb: *x\n", "utf-8-sig", newline="\r\n")
    assert apply_overrides(read_config(tmp_path / "a.yaml"), ["b.lr=2"]) == {
        "a": {"lr": 0.001},
        "b": {"lr": 2},
    }


def test_adapt_names_a_setting_that_its_method_lacks(refusal, workspace):
    adapt = ["adapt", "--detector", workspace / "model.safetensors", "--target", workspace / "coco"]
    assert "with --method equalise, unknown setting 'tau1'" in refusal("tau1=2", command=adapt)
    assert "needs --source" in refusal(command=adapt)
