"""What the API server accepts, and what it lets through that KubeRay or a careful admin would not."""

import ipaddress
import json
import re
import shlex

import pytest
import ray

from ctaod_platform.jobs import JOBS
from deployment.pods import dockerfile, named, objects, rendered
from support import ROOT, run

OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())
STRICT = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]


def ray_templates(cluster):
    """With the autoscaler that the operator adds to the head."""
    head, options = cluster["headGroupSpec"]["template"], cluster["autoscalerOptions"]
    own = {name: options[name] for name in ("securityContext", "volumeMounts")}
    sidecar = {**head["spec"]["containers"][0], "name": "autoscaler", "ports": [], **own}
    yield {**head, "spec": {**head["spec"], "containers": [*head["spec"]["containers"], sidecar]}}
    yield from (group["template"] for group in cluster["workerGroupSpecs"])


def pods(overlay):
    """Every distinct pod that the overlay leads to."""
    templates = []
    for each in objects(overlay):
        spec = each.get("spec", {})
        if each["kind"] in ("RayCluster", "RayJob"):
            templates += ray_templates(spec.get("rayClusterSpec", spec))
        if template := spec.get("template") or spec.get("submitterPodTemplate"):
            claimed = [claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", ())]
            template["spec"]["volumes"] += [
                {"name": n, "persistentVolumeClaim": {"claimName": n}} for n in claimed
            ]
            templates.append(template)
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"p{n}", "namespace": "ctaod"},
            "spec": json.loads(spec),
        }
        for n, spec in enumerate(sorted({json.dumps(each["spec"]) for each in templates}))
    ]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_and_its_pods_pass_strictly_at_the_restricted_level(overlay, kuberay):
    assert kuberay("apply", *STRICT, given=rendered(overlay)).count("dry run") == len(objects(overlay))
    # Pod Security does not look inside a custom resource.
    made = kuberay("create", *STRICT, given="".join(map(json.dumps, pods(overlay))))
    assert made.count("created") == 6 + overlay.endswith("jobs")


def test_those_checks_can_fail(kuberay):
    pod, cluster = pods("cpu")[0], named("cpu", "ctaod", "RayCluster")
    del pod["spec"]["securityContext"]
    cluster["spec"]["workerGroupSpecs"][0]["maxReplica"] = 1
    assert "violates PodSecurity" in kuberay.attempt("create", *STRICT, given=json.dumps(pod)).stderr
    assert "unknown field" in kuberay.attempt("apply", *STRICT, given=json.dumps(cluster)).stderr


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_containers_are_pinned_confined_and_refer_to_what_exists(overlay, kubectl):
    keys = kubectl.get("secret", "credentials")["data"].keys()
    claims = {each["metadata"]["name"] for each in objects(overlay, "PersistentVolumeClaim")} | {"data"}
    for spec in (pod["spec"] for pod in pods(overlay)):
        is_head = spec["containers"][-1]["name"] == "autoscaler"
        assert spec.get("automountServiceAccountToken", True) == is_head
        assert {
            each.get("persistentVolumeClaim", {}).get("claimName", "data") for each in spec["volumes"]
        } <= claims
        for container in spec["containers"]:
            assert re.fullmatch(r"[\w./]+:\d+(\.\d+)+", container["image"])
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["resources"]["limits"]["memory"] and container["resources"]["requests"]["cpu"]
            for variable in container.get("env", ()):
                if re.search("PASSWORD|SECRET|TOKEN", variable["name"]):
                    assert variable["valueFrom"]["secretKeyRef"]["key"] in keys
    assert not {each["kind"] for each in objects(overlay)} & {"Secret", "Ingress", "ClusterRoleBinding"}
    assert {each["spec"].get("type") for each in objects(overlay, "Service")} == {None}


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_each_job_has_a_rayjob_that_the_operator_would_take(kind):
    cluster, jobs = named(kind, "ctaod", "RayCluster")["spec"], objects(f"{kind}-jobs", "RayJob")
    assert sorted(job["metadata"]["labels"]["job"] for job in jobs) == JOBS.names()
    assert cluster["rayVersion"] == ray.__version__ and cluster["authOptions"]["mode"] == "token"
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    limits = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert ("nvidia.com/gpu" in limits) == (kind == "gpu")
    for job in jobs:
        spec, script = job["spec"], shlex.split(job["spec"]["entrypoint"])[1]
        assert re.fullmatch(r"[a-z][a-z-]{0,45}[a-z]", job["metadata"]["name"])
        assert (ROOT / script).stem == job["metadata"]["labels"]["job"] and (ROOT / script).is_file()
        assert spec["rayClusterSpec"] == cluster and "clusterSelector" not in spec
        assert spec["backoffLimit"] and spec["shutdownAfterJobFinishes"] and "runtimeEnvYAML" not in spec


def test_secrets_are_random_and_never_replaced(kubectl):
    first = kubectl.get("secret", "credentials")["data"]
    run([ROOT / "k8s/create-secrets.sh"], kubectl.environment)
    assert kubectl.get("secret", "credentials")["data"] == first
    assert len(set(first.values())) == len(first) and min(map(len, first.values())) >= 64


def test_the_network_policies_allow_just_these_connections():
    ray_node, policies = (
        {"ray.io/is-ray-node": "yes"},
        [each["spec"] for each in objects("cpu", "NetworkPolicy")],
    )
    inside = {role: ray_node | {"ray.io/node-type": role} for role in ("head", "worker")}
    for each in objects("cpu-jobs"):
        if template := each.get("spec", {}).get("template") or each.get("spec", {}).get(
            "submitterPodTemplate"
        ):
            inside[template["metadata"]["labels"]["app"]] = template["metadata"]["labels"]
    namespaces = {"operator": "kuberay-system", "neighbour": "default"}
    addresses = {"internet": "203.0.113.7", "api-server": "10.0.0.1", "link-local": "169.254.1.1"}

    def selects(selector, name):
        return name in inside and selector.get("matchLabels", {}).items() <= inside[name].items()

    def is_peer(peer, name):
        if block := peer.get("ipBlock"):
            networks = map(ipaddress.ip_network, (block["cidr"], *block["except"]))
            within = [
                name in addresses and ipaddress.ip_address(addresses[name]) in each for each in networks
            ]
            return within[0] and not any(within[1:])
        if "namespaceSelector" in peer:
            return peer["namespaceSelector"]["matchLabels"] == {
                "kubernetes.io/metadata.name": namespaces.get(name)
            }
        return selects(peer["podSelector"], name)

    def lets(name, direction, other, port):
        own = [
            each
            for each in policies
            if selects(each["podSelector"], name) and direction in each["policyTypes"]
        ]
        return not own or any(
            port in [each["port"] for each in rule.get("ports", [{"port": port}])]
            and any(is_peer(peer, other) for peer in rule.get("to") or rule["from"])
            for policy in own
            for rule in policy.get(direction.lower(), ())
        )

    listening = {"head": (6379, 8265), "worker": (10002,), "mlflow": (5000,), "postgres": (5432,)}
    listening |= {"object-store": (8333, 18333), "neighbour": (80,), **dict.fromkeys(addresses, (80, 443))}
    allowed = {
        f"{source} {target}:{port}"
        for source in (*inside, *namespaces, "internet")
        for target, ports in listening.items()
        for port in ports
        if source != target and {source, target} & inside.keys()
        if lets(source, "Egress", target, port) and lets(target, "Ingress", source, port)
    }
    assert allowed == {
        *(
            f"{node} {each}"
            for node in ("head", "worker")
            for each in ("mlflow:5000", "object-store:8333", "internet:443")
        ),
        *("worker head:6379", "worker head:8265", "head worker:10002", "head api-server:443"),
        *("submitter head:8265", "operator head:8265", "mlflow-user mlflow:5000"),
        *("mlflow postgres:5432", "mlflow object-store:8333"),
    }


def test_the_image_is_pinned_unprivileged_and_holds_the_repository():
    assert re.fullmatch(r"python:3\.\d+\.\d+-slim-\w+", dockerfile("FROM")[0][0])
    assert dockerfile("USER") == [["1000:1000"]] and dockerfile("WORKDIR")
    copied = {source for line in dockerfile("COPY") for source in line[:-1]}
    assert copied == set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert copied > {"jobs", "constraints.txt"} and all((ROOT / each).exists() for each in copied)
