"""`ctaod run` from an installation, with no checkout in reach."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from support import ROOT, SMALL_SYNTHETIC_SWEEP, quiet_environment, run


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_sweep_runs_from_an_installation(origin, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if origin == "wheel":
        run(
            [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source],
            cwd=tmp_path,
        )
        (package,) = tmp_path.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "--message", "test"]):
            run(["git", *command], cwd=source)
        package = f"git+{source.as_uri()}"

    # It borrows this environment's dependencies, but not its editable ctaod: nested .pth files are not read.
    run([sys.executable, "-m", "venv", "--without-pip", environment], cwd=tmp_path)
    (site_packages,) = environment.glob("lib/python*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", package]
    run([environment / "bin/python", "-m", "pip", *install], cwd=tmp_path)
    shutil.rmtree(source)
    located = run(
        [environment / "bin/python", "-c", "import ctaod_platform; print(ctaod_platform.__file__)"],
        cwd=tmp_path,
    )
    assert Path(located.stdout.strip()).is_relative_to(site_packages)

    command = [
        environment / "bin/ctaod",
        "run",
        "sweep_skip",
        "--json",
        "--store",
        "store",
        *SMALL_SYNTHETIC_SWEEP,
    ]
    result = json.loads(run(command, quiet_environment(tmp_path / "home"), cwd=tmp_path).stdout)
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 3
    assert "synthetic" in Path(result["report"]).read_text()
