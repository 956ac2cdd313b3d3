"""`ray job submit` against real heads."""

import json
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from ctaod_platform.code_version import code_version
from support import ROOT, free_port, quiet_environment, run


@contextmanager
def head(kind, home):
    """Yields the environment of a shell that can submit to it."""
    port = free_port()
    # Ray's own head reports that its usage statistics are off, so that goes to a closed local port.
    environment = quiet_environment(home, RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{free_port()}")
    command = ["ctaod", "head", "--port", str(port)]
    if kind == "ray":
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        command = ["ray", "start", "--head", "--block", f"--port={free_port()}", f"--dashboard-port={port}"]
    with subprocess.Popen(command, env=environment, cwd=ROOT) as process:
        try:
            for _ in range(240):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert process.poll() is None
                time.sleep(0.5)
            time.sleep(5)  # the node's job agent starts after the dashboard
            yield {**environment, "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}"}
        finally:
            process.terminate()


def submit(environment, workspace, store, *options, cwd=ROOT):
    job = ["python", "jobs/sweep_skip.py", "--config", workspace / "sweep.yaml", "--store", store]
    assert "Recommended" in run(["ray", "job", "submit", *options, "--", *job], environment, cwd=cwd).stdout
    trials = json.loads(next(store.glob("studies/*/summary.json")).read_text())["trials"]
    assert [trial["status"] for trial in trials] == ["finished"] * 5
    return {trial["run"]["code"] for trial in trials}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ctaod", "ray"])
def test_workers_run_the_drivers_code_with_and_without_a_working_dir(kind, workspace, tmp_path):
    edited = tmp_path / "edited"
    for folder in ("ctaod_core", "platform", "dashboards", "jobs"):
        shutil.copytree(ROOT / folder, edited / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for package in ("ctaod_core", "platform/ctaod_platform", "dashboards/ctaod_dashboards"):
        (edited / package / "edit.py").write_text("# differs from the installed copy\n")
    program = (
        "import sys; sys.path[:0] = ['.', 'platform', 'dashboards']\n"
        "from ctaod_platform.code_version import code_version; print(code_version())"
    )
    edited_version = run([sys.executable, "-c", program], cwd=edited).stdout.strip()
    assert edited_version != code_version()

    with head(kind, tmp_path / "home") as environment:
        assert submit(environment, workspace, tmp_path / "first") == {code_version()}
        assert submit(environment, workspace, tmp_path / "second", "--working-dir", ".", cwd=edited) == {
            edited_version
        }
