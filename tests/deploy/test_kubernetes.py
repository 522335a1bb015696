"""The manifests against the schemas of Kubernetes, and the pod of deploy/kubernetes.yaml under podman."""

import pytest

from tests.deploy.pods import Pod, on_the_tiny_model, read_manifests
from tests.deploy.service import in_container
from tests.deploy.tools import run

MANIFESTS = read_manifests("kubernetes.yaml")
SPEC = MANIFESTS["Deployment"]["spec"]["template"]["spec"]
(CONTAINER,) = SPEC["containers"]
VERSIONS = ["1.30", "1.37"]


@pytest.fixture
def schemas():
    return pytest.importorskip("kubernetes_validate", reason="make test-deploy installs kubernetes-validate")


def built_in_resources_of_kuberay():
    """A RayCluster is not one, but the operator makes a pod from each of its templates."""
    manifests = read_manifests("kuberay.yaml")
    cluster = manifests.pop("RayCluster")["spec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]} for group in groups]
    return [*manifests.values(), *pods]


@pytest.mark.parametrize("version", VERSIONS)
def test_the_manifests_fit_the_schemas(schemas, version):
    for resource in (*MANIFESTS.values(), *built_in_resources_of_kuberay()):
        schemas.validate(resource, version, strict=True)


def test_a_misspelt_field_would_be_found(schemas):
    deployment = read_manifests("kubernetes.yaml")["Deployment"]
    deployment["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]["periodSecond"] = 1
    with pytest.raises(schemas.ValidationError, match="periodSecond"):
        schemas.validate(deployment, VERSIONS[-1], strict=True)


def test_the_pod_serves_recovers_reloads_and_stops(sandbox, image, model, tmp_path):
    pod = Pod("pod", SPEC, on_the_tiny_model(MANIFESTS["ConfigMap"]), tmp_path, image, model)
    name = pod.start(CONTAINER)
    server = in_container(name, pod.url(CONTAINER, "http"))
    for kind in ("startup", "readiness", "liveness"):
        server.wait(lambda kind=kind: pod.passes(CONTAINER, kind), f"the {kind} probe")
    server.assert_unprivileged(10001)
    incident = server.assert_survives_a_shard_kill()
    reload = "LAUNCHER_API_KEY=$(cat /run/secrets/shardkeeper/api-key) launcher reload"
    server.assert_reloads(lambda: server.run("sh", "-c", reload))

    server.assert_drains(lambda: run("podman", "stop", name))
    assert run("podman", "wait", name) == "0"
    run("podman", "start", name)
    server.wait_ready().assert_remembers(incident, "launcher", "incidents")
