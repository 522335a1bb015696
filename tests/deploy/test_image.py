"""deploy/Dockerfile, built by buildah and run by podman with the options that docs/deployment.md gives."""

from urllib.parse import urlsplit

import pytest

from launcher import Client
from tests.deploy import images
from tests.deploy.service import KEY, in_container
from tests.deploy.tools import attempt, repeated, run

NAME = "server"
LOCKED_DOWN = ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]


@pytest.fixture(scope="module")
def container(sandbox, image, model):
    options = ["--shm-size=1g", "--stop-timeout=90", "--volume=data:/data", f"--volume={model}:/model:ro"]
    options.append("--sysctl=net.ipv4.ip_unprivileged_port_start=0")  # Docker sets that by itself
    options += repeated("--publish", ["127.0.0.1:8000:80", "127.0.0.1:8001:81"])
    options += repeated("--env", ["MODEL_ID=/model", f"LAUNCHER_SERVER__API_KEY={KEY}", f"LAUNCHER_API_KEY={KEY}"])
    run("podman", "create", f"--name={NAME}", *LOCKED_DOWN, *options, image)


@pytest.fixture
def server(container):
    run("podman", "start", NAME)
    return in_container(NAME, "http://127.0.0.1:8000").wait_ready()


def is_healthy():
    return attempt("podman", "healthcheck", "run", NAME).returncode == 0


def exit_code():
    return int(run("podman", "wait", NAME))


def test_it_answers_on_both_ports_and_passes_its_health_check(server):
    assert is_healthy()
    assert server.request("GET", "/status", headers={}).status_code == 401
    with Client("127.0.0.1:8001", api_key=KEY) as client:
        assert client.generate("Once", max_tokens=8, temperature=0, ignore_eos=True).text == server.complete()


def test_it_runs_unprivileged_on_a_read_only_root(server):
    server.assert_unprivileged(10001)


def test_it_has_its_compiled_kernels_and_all_its_dependencies(server):
    assert server.status()["replicas"][0]["shards"][0]["attention"] == "cpu"
    server.run("pip", "check")


def test_it_serves_the_page(server):
    server.assert_serves_the_page()


def test_a_signal_reloads_it(server):
    server.assert_reloads(lambda: server.signal("HUP", 1))


def test_the_fleet_commands_work_inside_it(server):
    server.assert_reloads(lambda: server.run("launcher", "reload"))


def test_it_survives_a_shard_kill_and_remembers_that_after_a_kill_of_the_container(server):
    incident = server.assert_survives_a_shard_kill()
    run("podman", "kill", NAME)
    exit_code()
    run("podman", "start", NAME)
    server.wait_ready().assert_remembers(incident, "launcher", "incidents")


def test_a_stop_lets_a_request_finish(server):
    server.assert_drains(lambda: run("podman", "stop", NAME))
    assert exit_code() == 0
    assert not is_healthy()


def test_a_start_that_fails_gives_the_cause_as_its_last_line_and_leaves_it_in_the_volume(sandbox, image):
    once = ["podman", "run", "--rm", "--network=none", "--volume=failed:/data", "--env=PORT=8000", *LOCKED_DOWN]
    once.append("--no-healthcheck")  # podman would add its own complaint, that it finds no systemd to schedule one
    result = attempt(*once, image, "--model=/no/such/folder")
    assert result.returncode == 78
    assert "/no/such/folder" in result.stderr.splitlines()[-1]
    assert "/no/such/folder" in run(*once, "--entrypoint=launcher", image, "incidents")


def test_the_build_left_no_mirror_in_it(sandbox, image):
    settings = [images.debian_mirror(), *images.pip_settings().values()]
    places = {word.rstrip("/") for value in settings for word in value.split() if urlsplit(word).scheme}
    described = run("podman", "image", "inspect", image)
    assert [place for place in places if place in described] == []
    grep = ["--entrypoint=grep", image, "--recursive", "--files-with-matches", "--fixed-strings"]
    grep += [*repeated("--regexp", places), "/etc", "/root", "/var", "/opt/shardkeeper/pyvenv.cfg"]
    found = attempt("podman", "run", "--rm", "--network=none", "--user=0", *grep)
    assert (found.stdout, found.returncode) == ("", 1)
