"""With no setting from the user, nothing listens or connects beyond loopback.

The job runs in a network namespace that has only a loopback interface, so a fault could reach nothing.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, SMALL_SYNTHETIC_SWEEP, run

ISOLATE = ["unshare", "--net", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
LOOPBACK = re.compile(r"127\.\d+\.\d+\.\d+|::1|::ffff:127\.0\.0\.1")
DESTINATION = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')
LISTENER = re.compile(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>")

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["unshare", "strace", "ip"]))
    or subprocess.run([*ISOLATE, "true"]).returncode != 0,
    reason="needs strace, iproute2 and the right to make namespaces",
)


def traced(script, tmp_path, quiet_variables):
    """The addresses that were listened on, and the (port, address) pairs that were contacted."""
    (tmp_path / "home").mkdir()
    environment = {name: value for name, value in os.environ.items() if name not in quiet_variables}
    environment |= {
        "HOME": str(tmp_path / "home"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    trace = [
        "strace",
        "-f",
        "-yy",
        "--seccomp-bpf",
        "-e",
        "trace=connect,listen,sendmmsg",
        "-o",
        tmp_path / "trace",
    ]
    prepare = ["bash", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "-"]
    run([*ISOLATE, *prepare, *trace, "bash", "-ec", *script], environment)
    text = (tmp_path / "trace").read_text()
    return set(LISTENER.findall(text)), set(DESTINATION.findall(text))


def assert_silent(listeners, destinations):
    assert listeners and destinations
    assert not [address for address in listeners if not LOOPBACK.fullmatch(address)]
    assert not [
        (port, address) for port, address in destinations if port == "53" or not LOOPBACK.fullmatch(address)
    ]


def test_a_job_with_training_is_silent_and_leaves_the_home_alone(tmp_path, quiet_variables):
    job = ["python", ROOT / "jobs/sweep_skip.py", "--store", tmp_path / "store", *SMALL_SYNTHETIC_SWEEP]
    assert_silent(*traced(['"$@"', "-", *job], tmp_path, quiet_variables))
    assert list(tmp_path.glob("store/trials/*/result.json"))
    assert not [path for path in (tmp_path / "home").rglob("*") if path.is_file()]


def test_the_head_and_the_ui_are_silent(tmp_path, quiet_variables):
    script = """
    touch "$1/mlflow.db"
    ctaod head & head=$!
    ctaod ui --store "$1" & ui=$!
    trap 'kill $head $ui; wait' EXIT
    for port in 8265 5000; do
        timeout 120 bash -c "until : 2>/dev/null >/dev/tcp/127.0.0.1/$port; do sleep 1; done"
    done
    sleep 8
    ray job submit --address http://127.0.0.1:8265 -- python -c pass
    """
    assert_silent(*traced([script, "-", tmp_path], tmp_path, quiet_variables))


def test_the_trace_would_show_an_open_listener(tmp_path, quiet_variables):
    program = "import socket; socket.create_server(('', 9000))"
    assert traced(['python -c "$1"', "-", program], tmp_path, quiet_variables)[0] == {"0.0.0.0"}
