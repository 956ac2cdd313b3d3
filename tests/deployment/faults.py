"""A head and two nodes that share no folder but `/mnt/shared`, and the things that can happen to them."""

import json
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from deployment.pods import until
from support import run

KINDS = ("worker", "node", "driver", "mlflow", "s3", "disk")
# As `ray up` would leave it: a job that starts while a node is down still counts on two.
NODE_TYPES = {"available_node_types": {"cpu": {"resources": {"CPU": 1}, "max_workers": 2}}}
_BUSY = r"ray::(ImplicitFunc|RayTrainWorker|Shard|Statistics|build|TrainController)|ctaod_platform"


class Stage:
    def __init__(self, site):
        self._site, self.disk = site, site.folder / "disk"
        self.disk.mkdir()
        run(["mount", "-t", "tmpfs", "-o", "size=400m", "disk", self.disk])
        (self.disk / "shared").mkdir()
        self.head = site.ray_node("head", volumes={"/mnt/shared": self.disk / "shared"})
        (self.head.volumes["/tmp"] / "ray_bootstrap_config.yaml").write_text(json.dumps(NODE_TYPES))
        self.head.start().ready()
        self.workers = [self._new_worker(number) for number in range(2)]
        for worker in self.workers:
            worker.ready()

    def _new_worker(self, number):
        """With nothing that an earlier one had fetched."""
        volumes = {"/mnt/shared": self.disk / "shared", "/mnt/cache": Path(tempfile.mkdtemp(dir=self.disk))}
        return self._site.ray_node(f"worker-{number}", volumes=volumes).start()

    def close(self):
        for pod in (*self.workers, self.head):
            pod.kill()

    # Each fault returns what heals it, or None if it found nothing to hit.

    def worker(self, random):
        if not (busy := [process for pod in self.workers for process in pod.processes(_BUSY)]):
            return None
        with suppress(psutil.NoSuchProcess):
            random.choice(busy).kill()
            return lambda: None

    def node(self, random):
        (lost := self.workers[number := random.randrange(2)]).kill()

        def replace():
            shutil.rmtree(lost.volumes["/mnt/cache"])
            self.workers[number] = self._new_worker(number)

        return replace

    def driver(self, random, number=None):
        """Killed, or asked to stop, which it must within 15 seconds."""
        number = number or random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        for driver in self.head.processes("^python jobs/")[:1]:
            with suppress(psutil.NoSuchProcess):
                driver.send_signal(number)
                started = time.monotonic()
                until(lambda own=driver: not own.is_running(), 15)
                print(f"{number.name}: the driver ended after {time.monotonic() - started:.1f} s")
                return lambda: None

    def mlflow(self, random):
        (server := self._site.services["mlflow"]).kill()
        return server.start

    def s3(self, random):
        """It stops answering, or the network refuses to reach it."""
        if random.random() < 0.5:
            (server := self._site.services["object-store"]).signal_all(signal.SIGSTOP)
            return lambda: server.signal_all(signal.SIGCONT)
        if "10:" not in run(["ip", "rule"]).stdout:  # the rule that delivers to loopback comes first
            run(["ip", "rule", "add", "pref", "10", "lookup", "local"])
            run(["ip", "rule", "del", "pref", "0"])
        run(["ip", "rule", "add", "pref", "5", "ipproto", "tcp", "dport", "8333", "prohibit"])
        return lambda: run(["ip", "rule", "del", "pref", "5"])

    def disk_full(self, random):
        """The disk of the nodes' caches, and of a store that is a folder."""
        filler = self.disk / "filler"
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**22))
        return filler.unlink

    def strike(self, kind, random):
        return getattr(self, "disk_full" if kind == "disk" else kind)(random)
