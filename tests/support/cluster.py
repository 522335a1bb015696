"""A real Ray cluster on a network of its own. The calling thread is on the head's machine."""

import ctypes
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from launcher.supervisor import keeper
from launcher.supervisor.processes.process import spawn_under_keeper
from tests.support.server import wait_until

_NEW_NETWORK = 0x40000000
_HEAD = "10.77.0.1"
_RAY = [str(Path(sys.executable).with_name("ray")), "start", "--block", "--object-store-memory=80000000"]
_MACHINE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def can_make_machines():
    with suppress(OSError):
        return subprocess.run([*_MACHINE, "ip", "link", "add", "type", "veth"], capture_output=True).returncode == 0
    return False


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class Cluster(ExitStack):
    address = f"{_HEAD}:6379"

    def __init__(self, environment):
        super().__init__()
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        self._environment = {**os.environ, **environment, **self.credentials, "RAY_USAGE_STATS_ENABLED": "0"}
        self._nodes = {}

    def start_head(self):
        libc = ctypes.CDLL(None)
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.callback(os.close, home)
        assert libc.unshare(_NEW_NETWORK) == 0
        self.callback(libc.setns, home, _NEW_NETWORK)
        for arguments in (
            "link set lo up",
            "link add name hub type bridge",
            f"addr add {_HEAD}/24 dev hub",
            "link set dev hub up",
        ):
            _ip(arguments)
        # Its path must be short, since Ray keeps sockets there.
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        options = [
            "--head",
            f"--node-ip-address={_HEAD}",
            "--num-cpus=0",
            "--include-dashboard=false",
            f"--temp-dir={self._folder}",
        ]
        pid, link, output = spawn_under_keeper([keeper.WORKER_FLAG, "/", *_RAY, *options], self._environment, {})
        lines = self.enter_context(open(output))  # noqa: SIM115
        self.callback(os.waitpid, pid, 0)
        self.callback(link.close)
        self._wait_for_ray(lines)

    def start_nodes(self, *names):
        for name in names:
            address = f"10.77.0.{len(self._nodes) + 2}"
            ray = shlex.join([*_RAY, f"--address={self.address}", f"--node-ip-address={address}", "--num-cpus=1"])
            network = f"ip link set lo up; ip addr add {address}/24 dev eth0; ip link set eth0 up"
            disk = f"mount -t tmpfs none {self._folder}"  # nodes that shared it would race for their sockets' names
            script = f"hostname {name}; {disk}; echo; read _; {network}; {ray}"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            node = self.enter_context(
                subprocess.Popen([*_MACHINE, "sh", "-ec", script], env=self._environment, **pipes)
            )
            self.callback(node.kill)
            self._nodes[name] = node
            node.stdout.readline()
            _ip(f"link add name {name} master hub up type veth peer name eth0 netns {node.pid}")
            print(file=node.stdin, flush=True)
        for name in names:
            self._wait_for_ray(self._nodes[name].stdout)

    def _wait_for_ray(self, lines):
        said = []
        for line in lines:
            if "Ray runtime started" in line:
                return
            said.append(line)
        raise AssertionError("".join(said))

    def connect(self, name, state):
        """`state` is up or down. Packets are lost without a word, as in a real partition."""
        _ip(f"link set dev {name} {'master hub' if state == 'up' else 'nomaster'}")

    def kill(self, name):
        self._nodes[name].kill()

    def shards(self, name):
        """By the pid that they have on their node."""
        found = {}
        for process in psutil.Process(self._nodes[name].pid).children(recursive=True):
            with suppress(psutil.Error, OSError):
                if process.cmdline()[-2:] == ["shard_proto.boot", "shard.main:main"] and "-I" not in process.cmdline():
                    pids = Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].splitlines()[0]
                    found[int(pids.split()[-1])] = process
        return found

    def wait_for_no_shards(self, *names):
        wait_until(lambda: not any(map(self.shards, names)), "the shards to end", timeout=60)
