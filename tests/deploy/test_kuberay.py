"""The pods of deploy/kuberay.yaml under podman, with the real Ray, started by the commands that KubeRay makes."""

from tests.deploy.pods import Pod, on_the_tiny_model, read_manifests
from tests.deploy.service import PATIENCE, in_container
from tests.deploy.tools import attempt, run
from tests.support.server import wait_until

MANIFESTS = read_manifests("kuberay.yaml")
HEAD = MANIFESTS["RayCluster"]["spec"]["headGroupSpec"]
(NODES,) = MANIFESTS["RayCluster"]["spec"]["workerGroupSpecs"]
LOGIN_SHELL = ["/bin/bash", "-lc", "--"]


def ray_start(group, *flags):
    for name, value in group["rayStartParams"].items():
        flags += (f"--{name}",) if value == "true" else (f"--{name}={value}",)
    return [*LOGIN_SHELL, " ".join(["ray start --block", *flags])]


def test_a_node_joins_the_head_and_serves_its_replica(sandbox, image, model, tmp_path_factory):
    files = on_the_tiny_model(MANIFESTS["ConfigMap"])
    files["config.toml"] = files["config.toml"].replace("replicas = 2", "replicas = 1")
    head = Pod("head", HEAD["template"]["spec"], files, tmp_path_factory.mktemp("head"), image, model)
    ray, launcher = HEAD["template"]["spec"]["containers"]
    head_ray = head.start(ray, *ray_start(HEAD, "--head"))
    wait_until(lambda: head.passes(ray, "readiness"), "Ray's head", PATIENCE)

    node = Pod("node", NODES["template"]["spec"], {}, tmp_path_factory.mktemp("node"), image, model)
    (worker,) = NODES["template"]["spec"]["containers"]
    address = f"--address={head.address}:6379"
    wait_for_head = f"for _ in $(seq 20); do ray health-check {address} && exit; sleep 1; done; false"
    init = node.start({**worker, "name": "wait-gcs-ready"}, *LOGIN_SHELL, wait_for_head)
    assert run("podman", "wait", init) == "0"
    node_ray = node.start(worker, *ray_start(NODES, address, "--num-cpus=1"))
    wait_until(lambda: node.passes(worker, "readiness"), "Ray's node", PATIENCE)

    head_launcher = head.start(launcher)
    server = in_container(head_launcher, head.url(launcher, "http")).wait_ready()
    assert head.passes(launcher, "liveness")
    assert "shard.main" in run("podman", "top", node_ray, "args")
    server.complete()

    pre_stop = ray["lifecycle"]["preStop"]["exec"]["command"]
    assert attempt("podman", "exec", head_ray, "timeout", "2", *pre_stop).returncode == 124
    run("podman", "stop", head_launcher)
    assert run("podman", "wait", head_launcher) == "0"
    run("podman", "exec", head_ray, *pre_stop)
