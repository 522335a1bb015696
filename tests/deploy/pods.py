"""Runs the pod of a manifest with podman, in the way that a kubelet would: its user, volumes, variables and probes."""

import socket
from contextlib import suppress

import httpx
import yaml

from tests.deploy.service import KEY
from tests.deploy.tools import DEPLOY, repeated, run

SECRET = {"api-key": KEY, "ray-token": "a-test-token"}


def read_manifests(name):
    return {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / name).read_text())}


def on_the_tiny_model(config_map):
    """The files of the ConfigMap, with the model and the device that an operator would also set."""
    config = config_map["data"]["config.toml"].replace("Qwen/Qwen3-8B", "/model").replace('"cuda"', '"cpu"')
    return {"config.toml": config.replace("16384", "256")}


class Pod:
    def __init__(self, name, spec, config_files, folder, image, model):
        self._name = name
        self._spec = spec
        self._folder = folder
        self._image = image
        self._model = model
        for volume in spec.get("volumes", []):
            self._make_volume(volume, config_files)
        shared = "net,ipc,uts,pid" if spec.get("shareProcessNamespace") else "net,ipc,uts"
        run("podman", "pod", "create", f"--name={name}", f"--share={shared}")
        run("podman", "pod", "start", name)
        infra = run("podman", "pod", "inspect", "--format={{.InfraContainerID}}", name)
        self.address = run("podman", "inspect", "--format={{.NetworkSettings.IPAddress}}", infra)

    def _make_volume(self, volume, config_files):
        folder = self._folder / volume["name"]
        folder.mkdir()
        files = config_files if "configMap" in volume else {}
        secret = volume.get("secret", {})
        if secret:
            files = {item["path"]: SECRET[item["key"]] for item in secret["items"]}
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(secret.get("defaultMode", 0o644))
        run("chgrp", "--recursive", self._spec["securityContext"]["fsGroup"], folder)
        folder.chmod(0o2777)

    def start(self, container, *command):
        """Returns the container's name. `command` replaces the image's entry point and the container's arguments."""
        name = f"{self._name}-{container['name']}"
        options = [f"--pod={self._name}", f"--name={name}", f"--volume={self._model}:/model:ro"]
        options.append(f"--stop-timeout={self._spec.get('terminationGracePeriodSeconds', 30)}")
        options.append("--user={runAsUser}:{runAsGroup}".format(**self._spec["securityContext"]))
        options += _security_options(container.get("securityContext", {}))
        options += repeated("--env", _variables(container))
        for mount in container.get("volumeMounts", []):
            mode = "ro" if mount.get("readOnly") else "rw"
            options.append(f"--volume={self._folder / mount['name']}:{mount['mountPath']}:{mode}")
        arguments = container.get("args", [])
        if command:
            options.append(f"--entrypoint={command[0]}")
            arguments = command[1:]
        run("podman", "run", "--detach", *options, self._image, *arguments)
        return name

    def passes(self, container, kind):
        probe = container[f"{kind}Probe"]
        with suppress(OSError, httpx.TransportError):
            if "tcpSocket" in probe:
                socket.create_connection((self.address, probe["tcpSocket"]["port"]), timeout=5).close()
                return True
            url = self.url(container, probe["httpGet"]["port"]) + probe["httpGet"]["path"]
            return httpx.get(url, timeout=60, trust_env=False).is_success
        return False

    def url(self, container, port_name):
        (port,) = [each["containerPort"] for each in container["ports"] if each["name"] == port_name]
        return f"http://{self.address}:{port}"


def _security_options(context):
    options = repeated("--cap-drop", context.get("capabilities", {}).get("drop", []))
    if context.get("readOnlyRootFilesystem"):
        options += ["--read-only", "--read-only-tmpfs=false"]
    if context.get("allowPrivilegeEscalation") is False:
        options.append("--security-opt=no-new-privileges")
    return options


def _variables(container):
    for variable in container.get("env", []):
        if "value" in variable:
            yield f"{variable['name']}={variable['value']}"
            continue
        reference = variable["valueFrom"]["secretKeyRef"]
        if reference["key"] in SECRET or not reference.get("optional"):
            yield f"{variable['name']}={SECRET[reference['key']]}"
