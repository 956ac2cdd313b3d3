"""Real servers, started from the manifests. `make test-deployment` installs them and isolates the tests."""

import gzip
import json
import os
import secrets
import subprocess

import pytest

from deployment.pods import PATH, SERVERS, Site, until
from support import ROOT, run


@pytest.fixture(scope="session", autouse=True)
def _isolated():
    if not os.environ.get("CTAOD_ISOLATED"):
        pytest.skip("Kubernetes, PostgreSQL, S3 and fault tests run with `make test-deployment`")


class ApiServer:
    def __init__(self, folder):
        self.token, self.certificate = secrets.token_hex(16), folder / "certs/apiserver.crt"
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        run(["openssl", "genrsa", "-out", folder / "sa.key", "2048"])
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
            "current-context": "local",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.environment = {"PATH": PATH, "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        etcd = "--listen-client-urls={0}:2379 --advertise-client-urls={0}:2379 --listen-peer-urls={0}:2380"
        api = (
            "--etcd-servers={0}:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --cert-dir=certs "
            "--endpoint-reconciler-type=none --token-auth-file=tokens.csv --authorization-mode=RBAC "
            "--service-account-key-file=sa.key --service-account-signing-key-file=sa.key "
            "--service-account-issuer=https://localhost --service-cluster-ip-range=10.96.0.0/24"
        )
        with (folder / "log").open("w") as log:
            self.processes = [
                subprocess.Popen(
                    [SERVERS / name, *own.format("http://127.0.0.1").split()], cwd=folder, stderr=log
                )
                for name, own in (("etcd", etcd), ("kube-apiserver", api))
            ]
        until(lambda: self.attempt("get", "--raw", "/readyz").returncode == 0, 90, (folder / "log").read_text)

    def attempt(self, *arguments, given=None):
        command = ["kubectl", *map(str, arguments)]
        return subprocess.run(command, env=self.environment, input=given, capture_output=True, text=True)

    def __call__(self, *arguments, given=None):
        done = self.attempt(*arguments, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kind, name):
        return json.loads(self("-n", "ctaod", "get", kind, name, "-o", "json"))


@pytest.fixture(scope="session")
def kubectl(_isolated, tmp_path_factory):
    """Against an API server on which `create-secrets.sh` has run."""
    server = ApiServer(tmp_path_factory.mktemp("kubernetes"))
    run([ROOT / "k8s/create-secrets.sh"], server.environment)
    server("-n", "ctaod", "create", "serviceaccount", "default")  # a controller would
    yield server
    for process in server.processes:
        process.kill()


@pytest.fixture(scope="session")
def kuberay(kubectl, samples):
    """The same, with KubeRay's resource definitions."""
    for path in samples.glob("kuberay-crds/*.gz"):
        kubectl("apply", "--server-side", "-f", "-", given=gzip.decompress(path.read_bytes()).decode())
    until(lambda: kubectl.attempt("get", "rayclusters,rayjobs").returncode == 0, 60)
    return kubectl


@pytest.fixture(scope="session")
def site(kubectl, tmp_path_factory):
    """With PostgreSQL, S3 and MLflow running as `services`."""
    own = Site(tmp_path_factory.mktemp("site"), kubectl.get("secret", "credentials"))
    own.services = {name: own.workload(name).start() for name in ("object-store", "postgres")}
    own.services["postgres"].ready()
    own.services["mlflow"] = own.workload("mlflow", MLFLOW_WORKERS="1").start().ready()
    own.workload("mlflow-user").start().wait()
    own.services["object-store"].ready()
    yield own
    for process in own.pods:
        process.kill()
