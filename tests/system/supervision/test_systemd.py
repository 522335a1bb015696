"""What a real server tells systemd, heard on a socket that stands in for it."""

import signal
import socket
import threading
import time
import uuid

import pytest

from tests.support.server import wait_until

LOADS_WHEN_TOLD = """
if role in ("router", "shard"):
    print("NOTIFY_SOCKET is", os.environ.get("NOTIFY_SOCKET"))

@around("shard.startup:_open")
def held(open_device, *arguments):
    while not triggered():
        time.sleep(0.01)
    return open_device(*arguments)
"""


class Manager:
    """Reads all the time, as systemd does: the socket queues only a few datagrams."""

    def __init__(self, address):
        self.address = address
        self.messages = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(address.replace("@", "\0", 1) if address.startswith("@") else address)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        while data := self._socket.recv(4096):
            self.messages.append(dict(line.split("=", 1) for line in data.decode().splitlines()))

    def expect(self, key, count=1):
        """Waits for so many more messages with this key, and returns them."""
        start = len(self.messages)
        wait_until(lambda: len(self.having(key, start)) >= count, key)
        return self.having(key, start)

    def having(self, key, start=0):
        return [each for each in self.messages[start:] if key in each]

    @property
    def changes(self):
        changes = []
        for message in self.messages:
            changes += [key for key in ("READY", "RELOADING", "STOPPING") if message.get(key) == "1"]
        return changes

    def wait_changes(self, *expected):
        wait_until(lambda: len(self.changes) >= len(expected), expected[-1])
        assert self.changes == list(expected)

    def close(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()


@pytest.fixture
def manager(request, tmp_path_factory):
    abstract = getattr(request, "param", None) == "abstract"
    manager = Manager(f"@{uuid.uuid4().hex}" if abstract else str(tmp_path_factory.mktemp("sd") / "notify"))
    yield manager
    manager.close()


def test_systemd_hears_of_the_start_of_reloads_good_and_bad_and_of_the_stop(launch, manager, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("[supervisor]\nstartup_stall_timeout = 500\n")
    environment = {"NOTIFY_SOCKET": manager.address, "WATCHDOG_USEC": "200000"}
    server = launch(fault=LOADS_WHEN_TOLD, env=environment, arguments=[config], wait=False)

    server.wait(lambda: any(each["STATUS"].startswith("starting: replica 0") for each in manager.messages), "a phase")
    waiting = manager.expect("EXTEND_TIMEOUT_USEC", 3)
    assert all(int(each["EXTEND_TIMEOUT_USEC"]) > 500e6 for each in waiting)  # the launcher diagnoses a stall first
    assert manager.changes == []
    assert server.get("/health").status_code == 503

    server.trigger()
    manager.wait_changes("READY")
    assert server.post("/v1/completions", prompt="a", max_tokens=1).status_code == 200
    assert manager.expect("WATCHDOG", 3)[-1] == {"WATCHDOG": "1", "STATUS": "ready"}
    assert len(server.events("NOTIFY_SOCKET is None")) == 2, "only the launcher may speak to systemd"

    before = time.monotonic()
    server.process.send_signal(signal.SIGHUP)
    manager.wait_changes("READY", "RELOADING")
    assert before <= int(manager.having("RELOADING")[0]["MONOTONIC_USEC"]) / 1e6 <= time.monotonic()
    assert all(each["WATCHDOG"] == "1" for each in manager.expect("EXTEND_TIMEOUT_USEC", 3))
    assert manager.changes == ["READY", "RELOADING"]
    server.trigger()
    manager.wait_changes("READY", "RELOADING", "READY")
    server.wait(lambda: server.status()["generation"] == 2, "the new generation")

    config.write_text("not TOML")
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("reload failed; the old config stays")
    server.wait(lambda: "EXTEND_TIMEOUT_USEC" not in manager.expect("WATCHDOG", 3)[-1], "the end of the reload")
    assert manager.changes[-1] == "READY"

    server.process.terminate()
    assert server.wait_exit() == 0
    wait_until(lambda: manager.changes[-1] == "STOPPING", "STOPPING")


@pytest.mark.parametrize("manager", ["abstract"], indirect=True)
def test_a_start_that_fails_is_never_ready_and_a_watchdog_for_another_process_is_not_fed(launch, manager, tmp_path):
    environment = {"NOTIFY_SOCKET": manager.address, "WATCHDOG_USEC": "200000", "WATCHDOG_PID": "1"}
    server = launch(model=tmp_path, env=environment, wait=False)
    assert server.wait_exit() == 78
    manager.wait_changes("STOPPING")
    assert manager.having("STOPPING")[0]["STATUS"].startswith("failed: ")
    assert manager.having("WATCHDOG") == []
