"""The manifests' servers, with their own commands: who gets in, and a cluster that grows from nothing."""

import json

import psycopg2
import pyarrow.fs
import pytest
import requests

from ctaod_core.errors import InputError
from ctaod_platform import mirror
from ctaod_platform.specs import DatasetSpec
from ctaod_platform.stages.datasets import Datasets
from ctaod_platform.store import Store
from deployment.pods import named, rendered, until
from deployment.submitting import Job, as_the_jobs, upload_dataset


@pytest.fixture(scope="module", autouse=True)
def _logged_in(site):
    with as_the_jobs(site):
        upload_dataset(site)
        yield


def test_mlflow_wants_a_login_and_one_of_its_names(site):
    def status(host, *login, path="experiments/search?max_results=1"):
        address = f"http://127.0.0.1:5000/api/2.0/mlflow/{path}"
        return requests.get(address, headers={"Host": host}, auth=login or None, timeout=30).status_code

    jobs = "jobs", site.secrets["mlflow-jobs-password"]
    names = ("mlflow:5000", "mlflow.ctaod.svc:5000", "mlflow.ctaod.svc.cluster.local:5000", "localhost:5001")
    assert [status(name, *jobs) for name in names] == [200] * 4
    assert status("other.example:5000", *jobs) == 403
    assert status("mlflow:5000") == status("mlflow:5000", "admin", "password1234") == 401
    admin = "admin", site.secrets["mlflow-admin-password"]
    assert [status("mlflow:5000", *each, path="users/get?username=admin") for each in (admin, jobs)] == [
        200,
        403,
    ]
    site.workload("mlflow-user").start().wait()  # as on every later `apply`


def test_postgres_admits_only_mlflow_and_not_as_a_superuser(site):
    password = site.secrets["postgres-password"]
    with psycopg2.connect(host="127.0.0.1", user="mlflow", password=password) as own, own.cursor() as cursor:
        cursor.execute("SELECT rolsuper, (SELECT count(*) FROM users) FROM pg_roles WHERE rolname = 'mlflow'")
        assert cursor.fetchall() == [(False, 2)]
    for user, tried in (("postgres", password), ("mlflow", "wrong")):
        with pytest.raises(psycopg2.OperationalError):
            psycopg2.connect(host="127.0.0.1", user=user, password=tried)


def test_each_s3_user_has_only_its_own_buckets(monkeypatch):
    assert requests.get("http://127.0.0.1:8333/datasets/coco/val2017/0.png", timeout=30).status_code == 403
    for location in ("s3://mlflow/store", "s3://absent/store"):
        with pytest.raises(InputError, match=f"{location}: cannot use this store"):
            Store(location)


def test_an_address_is_fetched_from_any_root_and_needs_its_images(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))

    def selected(**spec):
        return Datasets(Store(str(tmp_path / "store")), str(tmp_path)).selected(DatasetSpec(**spec), "val")

    whole, file = selected(path="s3://datasets/coco"), "s3://datasets/coco/annotations/instances_val2017.json"
    assert selected(path=file, images="s3://datasets/coco/val2017").encoded(0) == whole.encoded(0)
    with pytest.raises(InputError, match="its images lie elsewhere"):
        selected(path=file)


def test_a_dataset_in_s3_is_followed_as_it_changes(site, tmp_path, monkeypatch):
    def indexed():
        datasets = Datasets(Store(str(tmp_path / "store")), "s3://datasets")
        return datasets.indexed(datasets.selected(DatasetSpec(path="frames"), "val"))

    def put(name, number):
        with s3.open_output_stream(f"datasets/frames/{name}") as stream:
            stream.write((site.folder / f"coco/val2017/{number}.png").read_bytes())

    s3 = pyarrow.fs.FileSystem.from_uri("s3://datasets")[0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "driver"))
    for number in range(3):
        put(f"{number} #+%.png", number)
    first = indexed()
    put("0 #+%.png", 7)
    s3.delete_file("datasets/frames/2 #+%.png")
    second = indexed()
    assert len(second) == 2 and first.value("digest", 0) != second.value("digest", 0)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "worker"))
    with pytest.raises(InputError, match="changed while the job ran"):
        mirror.on_this_node(first)
    assert mirror.on_this_node(second).encoded(0) == (site.folder / "coco/val2017/7.png").read_bytes()


@pytest.fixture(scope="module")
def head(site, kuberay):
    """With Ray's own autoscaler beside it, which reads and changes the RayCluster."""
    kuberay("apply", "-f", "-", given=rendered("cpu"))
    (account := site.folder / "account").mkdir()
    (account / "token").write_text(kuberay.token)
    (account / "ca.crt").write_bytes(kuberay.certificate.read_bytes())
    variables = {
        "RAY_CLUSTER_NAME": "ctaod",
        "RAY_CLUSTER_NAMESPACE": "ctaod",
        "RAY_enable_autoscaler_v2": "true",
    }
    variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT_HTTPS": "6443"}
    variables |= {
        "RAY_CLOUD_INSTANCE_ID": "head",
        "RAY_HEAD_POD_NAME": "head",
        "RAY_NODE_TYPE_NAME": "headgroup",
    }
    labels = {"ray.io/cluster": "ctaod", "ray.io/node-type": "head", "ray.io/group": "headgroup"}
    spec = named("cpu", "ctaod", "RayCluster")["spec"]["headGroupSpec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "head", "labels": labels}, "spec": spec}
    kuberay("-n", "ctaod", "create", "-f", "-", given=json.dumps(pod))
    own = site.ray_node("head", volumes={"/run/secrets/kubernetes.io/serviceaccount": account}, **variables)
    own.start().ready()
    sidecar = own.launch(["ray", "kuberay-autoscaler", "--cluster-name=ctaod", "--cluster-namespace=ctaod"])
    yield own
    sidecar.kill()
    own.kill()


def test_the_job_api_wants_the_token(head):
    assert requests.get("http://127.0.0.1:8265/api/jobs/", timeout=30).status_code == 401


def test_doctor_waits_for_the_autoscaler_and_looks_from_the_new_node(head, site, kuberay):
    doctor = Job(head, "ctaod doctor coco absent --json")
    until(
        lambda: kuberay.get("raycluster", "ctaod")["spec"]["workerGroupSpecs"][0]["replicas"], 120, doctor.log
    )
    worker = site.ray_node("worker-0").start()
    findings = doctor.result(status=1)
    worker.kill()
    assert "Waiting for the autoscaler, for up to 900 seconds: a trial needs 1 worker(s)" in doctor.log()
    assert [each["check"] for each in findings if not each["ok"]] == ["data s3://datasets/absent"] * 2
    from_worker = {each["check"] for each in findings if each["place"] != "driver" and each["ok"]}
    assert from_worker == {"GPUs", "libraries", "store", "disk", "tracking", "data s3://datasets/coco"}


def test_a_job_counts_on_gpus_that_are_not_up_yet_but_not_for_ever(head, kuberay):
    kuberay("apply", "-f", "-", given=rendered("gpu"))
    sweep = "python jobs/sweep_skip.py --config /tmp/sweep.yaml --store s3://ctaod/waiting"
    dry, large = (
        Job(head, f"{sweep} --dry-run --json"),
        Job(head, f"{sweep} --set resources.cpus_per_trial=7"),
    )
    training = {"cpus": 6, "gpus": 1, "workers": 2}
    expected = {"cpus_per_trial": 4, "gpus_per_trial": 1, "concurrent_trials": 8, "training": [training]}
    assert dry.result()["resources"] == expected
    assert "a trial needs 7 CPUs (resources.cpus_per_trial), but no node has over 6" in large.output(2)
    said = Job(head, f"{sweep} --set resources.wait_seconds=3").output(1)
    assert "error: gave up after 3 seconds" in said and "Traceback" not in said
