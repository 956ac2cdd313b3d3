"""Runs the manifests' containers as local processes, in place of the kubelet and of KubeRay's operator.

A container gets its own command, environment and volumes, the Dockerfile's environment, a read-only root,
its user and its own processes. All share one loopback network, where each Service's name resolves.
"""

import base64
import functools
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import requests
import yaml

from support import ROOT, run

SERVERS = ROOT / ".servers" / "bin"
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(SERVERS), os.environ["PATH"]])
HOSTS = ("mlflow", "postgres", "object-store", "ctaod-head-svc")
# What keeps Ray on loopback and silent, and which of the test's packages are imported.
INHERITED = (
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    "GLOO_SOCKET_IFNAME",
    "AWS_EC2_METADATA_DISABLED",
    "PYTHONPATH",
)


# `ray start` lets no node join under the setting that keeps Ray on loopback. Only that refusal is lifted.
JOINING = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**{**vars(scripts.ray_constants), "ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


@functools.cache
def rendered(overlay):
    return run([SERVERS / "kubectl", "kustomize", ROOT / "k8s/overlays" / overlay]).stdout


def objects(overlay, kind=None):
    found = yaml.load_all(rendered(overlay), yaml.CSafeLoader)
    return [each for each in found if kind in (None, each["kind"])]


def named(overlay, name, *kinds):
    (found,) = [
        each for each in objects(overlay) if each["metadata"]["name"] == name and each["kind"] in kinds
    ]
    return found


def dockerfile(instruction):
    text = (ROOT / "k8s/Dockerfile").read_text().replace("\\\n", " ")
    return [shlex.split(line) for line in re.findall(rf"^{instruction} (.*)", text, re.MULTILINE)]


def until(condition, seconds, what=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s: {what()}"
        time.sleep(0.3)
    return result


class Site:
    """What outlives a pod: secrets, claimed volumes and logs."""

    def __init__(self, folder, secret):
        self.folder, self.pods = folder, []
        self.secrets = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        names = [name + domain for name in HOSTS for domain in ("", ".ctaod.svc", ".ctaod.svc.cluster.local")]
        (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(names)}\n")
        (folder / "passwd").write_text("postgres:x:999:999::/tmp:/bin/sh\nctaod:x:1000:1000::/tmp:/bin/sh\n")

    def environment(self, container):
        is_ours = "/ctaod:" in container["image"]
        values = dict(pair.split("=", 1) for line in dockerfile("ENV") * is_ours for pair in line)
        for source in container.get("envFrom", ()):
            values |= named("cpu", source["configMapRef"]["name"], "ConfigMap")["data"]
        for each in container.get("env", ()):
            values[each["name"]] = each.get("value") or self.secrets[each["valueFrom"]["secretKeyRef"]["key"]]
        return values | {name: os.environ[name] for name in INHERITED if name in os.environ} | {"PATH": PATH}

    def workload(self, name, **environment):
        return Pod(
            self,
            name,
            named("cpu", name, "StatefulSet", "Deployment", "Job")["spec"]["template"],
            environment,
        )

    def ray_node(self, name, *, volumes=None, **environment):
        """`head`, or `worker-N` with one CPU, with the command and variables that the operator would add."""
        cluster, is_head = named("cpu", "ctaod", "RayCluster")["spec"], name == "head"
        group = cluster["headGroupSpec"] if is_head else cluster["workerGroupSpecs"][0]
        address = "127.0.0.1:6379" if is_head else "ctaod-head-svc.ctaod.svc.cluster.local:6379"
        options = {"num-cpus": 1, **group["rayStartParams"], "object-store-memory": 10**8}
        if is_head:
            options |= {"dashboard-host": "0.0.0.0"}
        else:  # pods would each have these ports to themselves
            number = int(name.partition("-")[2])
            ports = {"min-worker-port": 20000 + 500 * number, "max-worker-port": 20499 + 500 * number}
            options |= {"address": address, "dashboard-agent-listen-port": 19000 + number, **ports}
        command = (
            ["ray", "start", "--head", "--no-monitor"] if is_head else ["python", "-c", JOINING, "start"]
        )
        token = {
            "RAY_AUTH_MODE": cluster["authOptions"]["mode"],
            "RAY_AUTH_TOKEN": self.secrets["auth_token"],
        }
        pod = Pod(self, name, group["template"], {"RAY_ADDRESS": address, **token, **environment}, volumes)
        pod.command = [*command, "--block", *(f"--{option}={value}" for option, value in options.items())]
        pod.ports = {52365: options.get("dashboard-agent-listen-port", 52365)}
        (pod.volumes["/tmp"] / "ray_bootstrap_config.yaml").write_text("{}")
        return pod

    def logs(self):
        return "".join(path.read_text(errors="replace") for path in self.folder.glob("*.log"))


class Pod:
    def __init__(self, site, name, template, environment, volumes=None):
        """`volumes` are folders to mount in place of the template's, or besides them."""
        self._site, self._spec, self.name = site, template["spec"], name
        (self._container,) = self._spec["containers"]
        self.environment = site.environment(self._container) | environment
        self.command, self.ports, self.log = self._container.get("command"), {}, site.folder / f"{name}.log"
        mounts = self._container["volumeMounts"]
        self.volumes = {each["mountPath"]: self._volume(each["name"]) for each in mounts} | (volumes or {})
        self._process = None

    def _volume(self, name):
        volume = next((each for each in self._spec["volumes"] if each["name"] == name), None)
        if volume is None:  # claimed
            (folder := self._site.folder / f"{self.name}-{name}").mkdir(exist_ok=True)
            return folder
        folder = Path(tempfile.mkdtemp(dir=self._site.folder))
        files = (
            named("cpu", volume["configMap"]["name"], "ConfigMap")["data"] if "configMap" in volume else {}
        )
        for file, text in files.items():
            (folder / file).write_text(text)
        return folder

    def confined(self, command):
        user, folder = self._spec["securityContext"], self._site.folder
        # Sources are opened before any mount hides them. The last ones may themselves lie under /tmp.
        kept = {str(path) for path in (ROOT, Path(sys.prefix), SERVERS.resolve().parent)}
        return [
            *("bwrap", "--die-with-parent", "--unshare-pid", "--unshare-ipc", "--unshare-user"),
            *("--uid", str(user["runAsUser"]), "--gid", str(user["runAsGroup"])),
            *(
                "--ro-bind",
                "/",
                "/",
                "--dev",
                "/dev",
                "--proc",
                "/proc",
                "--tmpfs",
                "/mnt",
                "--tmpfs",
                "/run",
            ),
            *(word for name in ("hosts", "passwd") for word in ("--ro-bind", folder / name, f"/etc/{name}")),
            *(word for place, source in self.volumes.items() for word in ("--bind", source, place)),
            *(word for path in kept for word in ("--ro-bind", path, path)),
            *("--remount-ro", "/mnt", "--chdir", ROOT, *command),
        ]

    def launch(self, command):
        """As `kubectl exec` or a sidecar would, but without seeing the container's processes."""
        with self.log.open("a") as log:
            process = subprocess.Popen(self.confined(command), env=self.environment, stdout=log, stderr=log)
        self._site.pods.append(process)
        return process

    def start(self):
        self._process = self.launch(self.command)
        return self

    def wait(self):
        assert self._process.wait(180) == 0, self.log.read_text()

    def is_ready(self):
        assert self._process.poll() is None, self.log.read_text()[-5000:]
        return all(self._passes(probe) for name, probe in self._container.items() if name.endswith("Probe"))

    def ready(self):
        until(self.is_ready, 180, lambda: self.log.read_text()[-5000:])
        return self

    def _passes(self, probe):
        if "exec" in probe:
            command = self.confined(probe["exec"]["command"])
            return subprocess.run(command, env=self.environment, capture_output=True).returncode == 0
        port, path = probe["httpGet"]["port"], probe["httpGet"]["path"]
        try:  # the kubelet asks by the pod's address
            address = f"http://127.0.0.1:{self.ports.get(port, port)}{path}"
            return requests.get(address, headers={"Host": f"10.1.2.3:{port}"}, timeout=5).ok
        except requests.RequestException:
            return False

    def processes(self, pattern=""):
        """Those of this pod whose command line matches."""
        found, children = [], []
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._process.pid).children(recursive=True)
        for process in children:
            with suppress(psutil.NoSuchProcess):
                found += [process] * bool(re.search(pattern, " ".join(process.cmdline())))
        return found

    def signal_all(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        if self._process.poll() is None:
            processes = self.processes()
            self.signal_all(signal.SIGKILL)
            self._process.wait()
            psutil.wait_procs(processes, 10)
