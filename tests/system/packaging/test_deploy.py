"""The files in deploy/, against the real server, its config loader, and the tools that read them."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from string import Template
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from launcher.cli.options import config_source
from launcher.router.metrics import Metrics
from launcher.supervisor.shutdown import Shutdown
from shard_proto.child import EXIT_CONFIG, EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import View
from tests.support.certificates import write_certificate
from tests.support.server import LAUNCHER, Server

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
ALERTS = DEPLOY / "prometheus/alerts.yaml"
UNIT = DEPLOY / "shardkeeper.service"
KEY = "a-test-key"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def run(*arguments, **options):
    """The exit code, and all that was printed."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(list(map(str, arguments)), text=True, timeout=60, check=False, **streams, **options)
    return result.returncode, result.stdout


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """It has an API key, which probes and scrapes must not need, and has served one request."""
    server = Server(tiny, tmp_path_factory.mktemp("server"), env={"LAUNCHER_SERVER__API_KEY": KEY})
    try:
        url, key = f"{server.wait_ready().url}/v1/completions", {"Authorization": f"Bearer {KEY}"}
        server.http.post(url, json={"prompt": "a", "max_tokens": 4}, headers=key).raise_for_status()
        yield server
    finally:
        server.close()


# Metrics, alerts and the dashboard


def metrics_with_a_faulty_gpu():
    """Has the series that a healthy server on the CPU lacks."""
    readings = dict.fromkeys(["memory_used", "memory_total", "utilization", "temperature", "power"], 1)
    view = View(
        gpus=[{"uuid": "GPU-0", "xids": {79: 1}, **readings}],
        status={"remedies": [{"setting": "shards.attention", "value": "sdpa"}], "workers": [{"name": "w"}]},
    )
    return generate_latest(Metrics(lambda: view, "", local=True).registry).decode()


def queries():
    """Each query of the alerts and the dashboard, with the labels that its text or legend shows."""
    for group in yaml.safe_load(ALERTS.read_text())["groups"]:
        for rule in group["rules"]:
            yield rule["expr"], re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
    dashboard = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel.get("targets", [])):
        yield target["expr"].replace("$__rate_interval", "1m"), re.findall(r"{{(\w+)}}", target["legendFormat"])
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            yield selector, [label]


def unknown_names(query, shown, series):
    """The metrics, labels and label values in a query that no series has."""
    unknown, available = [], set()
    grouping = r"\b(by|on|without|ignoring) *\(([^)]*)\)"
    grouped = [(word, set(re.findall(r"\w+", labels))) for word, labels in re.findall(grouping, query)]
    for name, matchers in re.findall(r"\b([a-z_]\w*)\b(?!\()(?:{([^}]*)})?", re.sub(grouping, "", query)):
        if name in ("and", "or", "unless", "offset", "sum", "max"):
            continue
        if name not in series:
            unknown.append(name)
            continue
        available |= {"job", "instance", *series[name]}
        for label, values in re.findall(r'(\w+) *[=!]~?=? *"([^"]*)"', matchers):
            if label not in ("job", "instance"):
                unknown += [f"{label}={each}" for each in values.split("|") if each not in series[name].get(label, ())]
    unknown += [label for _, labels in grouped for label in labels - available]
    kept = available.intersection(*(labels for word, labels in grouped if word == "by"))
    return [*unknown, *(set(shown) - kept)]


@pytest.fixture(scope="module")
def series(server):
    """By name, then label: the values."""
    found = {"up": {}}
    for text in (server.get("/metrics").text, metrics_with_a_faulty_gpu()):
        for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
            labels = found.setdefault(sample.name, defaultdict(set))
            for label, value in sample.labels.items():
                labels[label].add(value)
    return found


def test_alerts_and_dashboard_use_only_metrics_and_labels_that_exist(series):
    mistakes = {query: unknown_names(query, shown, series) for query, shown in queries()}
    assert len(mistakes) > 30
    assert {query: names for query, names in mistakes.items() if names} == {}


@pytest.mark.parametrize(
    ("query", "shown", "mistake"),
    [
        ("rate(launcher_requests[5m])", [], "launcher_requests"),
        ('launcher_requests_total{outcome=~"failed|lost"}', [], "outcome=lost"),
        ('launcher_requests_total{status="failed"}', [], "status=failed"),
        ("sum by (rank) (launcher_replica_ready)", [], "rank"),
        ("sum by (job) (launcher_replica_ready)", ["replica"], "replica"),
    ],
)
def test_a_wrong_name_in_a_query_would_be_found(series, query, shown, mistake):
    assert unknown_names(query, shown, series) == [mistake]


@needs("promtool")
def test_promtool_accepts_the_metrics(server):
    served = server.get("/metrics").text
    assert "launcher_generated_tokens_total" in served
    for text in (served, metrics_with_a_faulty_gpu()):
        assert run("promtool", "check", "metrics", input=text) == (0, "")


@needs("promtool")
def test_promtool_accepts_the_alerts_and_the_queries_of_the_dashboard(tmp_path):
    rules = [{"record": f"query:number{index}", "expr": query} for index, (query, _) in enumerate(queries())]
    (tmp_path / "queries.yaml").write_text(yaml.safe_dump({"groups": [{"name": "queries", "rules": rules}]}))
    code, output = run("promtool", "check", "rules", ALERTS, tmp_path / "queries.yaml")
    assert code == 0, output


@needs("promtool")
def test_each_alert_fires_when_it_should_and_only_then():
    cases = ALERTS.with_name("alerts.test.yaml")
    code, output = run("promtool", "test", "rules", cases)
    assert code == 0, output
    tested = set(re.findall(r'alertname="(\w+)"', cases.read_text()))
    assert tested == set(re.findall(r"- alert: (\w+)", ALERTS.read_text()))


# Settings


def load(arguments, environment):
    """The config that `launcher run` would have. Nothing is started, so no address is bound."""
    words, settings = [], []
    for word in (rest := iter(map(str, arguments))):
        if word == "--set":
            settings.append(next(rest))
        else:
            words.append(word)
    with mock.patch.dict(os.environ, environment, clear=True):
        source = config_source(words, None, settings)
        assert source.remarks == []
        return source.load()


def longest_stop(config):
    return Shutdown.drain(0, config.supervisor.drain_delay, config.supervisor.drain_timeout).kill_at


def directives(name):
    return re.findall(rf"^{name}=(.*)", UNIT.read_text().replace("\\\n", ""), re.MULTILINE)


def instructions(name):
    return re.findall(rf"^{name} +(.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)


def image_environment():
    return dict(word.split("=", 1) for word in shlex.split(instructions("ENV")[-1]))


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    (unit := tmp_path / UNIT.name).write_text(UNIT.read_text().replace("/opt/shardkeeper/bin/launcher", LAUNCHER[0]))
    code, output = run("systemd-analyze", "verify", unit)
    # A misspelt directive is only a warning, and there may be some about this machine's own units.
    assert (code, [line for line in output.splitlines() if UNIT.name in line]) == (0, [])


def test_the_unit_passes_its_credential_and_fits_the_launcher(tmp_path):
    (credential,) = directives("LoadCredential")
    (tmp_path / credential.partition(":")[0]).write_text(f"{KEY}\n")
    command = Template(*directives("ExecStart")).substitute(CREDENTIALS_DIRECTORY=tmp_path)
    _, verb, *arguments = shlex.split(command.replace("/etc/shardkeeper", str(ROOT)))
    config = load(arguments, dict(each.split("=", 1) for each in directives("Environment")))
    assert (verb, config.server.api_key) == ("run", KEY)
    assert int(*directives("TimeoutStopSec")) > longest_stop(config)
    final = {int(code) for each in directives("RestartPreventExitStatus") for code in each.split()}
    assert final & {EXIT_CONFIG, EXIT_TEMPORARY} == {EXIT_CONFIG}


def test_the_image_listens_like_that_of_tgi_and_takes_its_variables():
    assert json.loads(*instructions("ENTRYPOINT")) == ["launcher", "run"]
    config = load([], image_environment() | {"MODEL_ID": "owner/name", "NUM_SHARD": "2"})
    assert (config.model.id, config.shards.tensor_parallel) == ("owner/name", 2)
    assert (config.server.host, config.server.http_port, instructions("EXPOSE")) == ("0.0.0.0", 80, ["80 81"])
    assert load(["--model-id", "owner/name"], image_environment() | {"PORT": "8080"}).server.http_port == 8080


def test_the_image_copies_just_what_the_build_context_holds():
    copied = {source for each in instructions("COPY") if "--from" not in each for source in each.split()[:-1]}
    outermost = {source for source in copied if not any(source.startswith(f"{other}/") for other in copied)}
    assert outermost == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert [source for source in copied if not (ROOT / source).exists()] == []


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        (["compose.yaml"], {}, ("auto", "auto", None)),
        (["compose.yaml", "compose.gpu.yaml"], {"NUM_SHARD": "2", "LAUNCHER_API_KEY": KEY}, ("cuda", 2, KEY)),
    ],
)
def test_the_settings_of_the_compose_files_load(files, variables, expected):
    services = [yaml.safe_load((DEPLOY / name).read_text())["services"]["shardkeeper"] for name in files]
    environment = {
        name: re.sub(r"\${(\w+):-(.*)}", lambda match: variables.get(*match.groups()), value)
        for service in services
        for name, value in service["environment"].items()
    }
    config = load([], image_environment() | environment)
    assert (config.shards.device, config.shards.tensor_parallel, config.server.api_key) == expected
    published = [int(each.rpartition(":")[2]) for each in services[0]["ports"]]
    assert published == [config.server.http_port, config.server.http_port + 1]
    assert int(services[0]["stop_grace_period"].removesuffix("s")) > longest_stop(config)


@pytest.fixture
def manifests():
    return {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}


def test_the_settings_of_the_pod_load_and_fit_its_ports_and_timeouts(manifests, tmp_path):
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {each["name"]: each for each in pod["volumes"]}
    for mount in container["volumeMounts"]:  # under tmp_path, as the kubelet would under /
        (folder := Path(f"{tmp_path}{mount['mountPath']}")).mkdir(parents=True)
        for item in volumes[mount["name"]].get("secret", {}).get("items", []):
            (folder / item["path"]).write_text(KEY)
        for name, text in manifests["ConfigMap"]["data"].items() if "configMap" in volumes[mount["name"]] else ():
            (folder / name).write_text(text.replace('"/', f'"{tmp_path}/'))
    environment = {each["name"]: each.get("value", KEY) for each in container["env"]}
    config = load([f"{tmp_path}{each}" for each in container["args"]], image_environment() | environment)

    assert (config.server.host, config.server.api_key) == ("0.0.0.0", KEY)
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports == {"http": config.server.http_port, "grpc": config.server.http_port + 1}
    assert {each["targetPort"] for each in manifests["Service"]["spec"]["ports"]} == set(ports)
    assert pod["terminationGracePeriodSeconds"] > longest_stop(config)
    liveness = container["livenessProbe"]
    assert liveness["periodSeconds"] * (liveness["failureThreshold"] - 1) > config.supervisor.stall_timeout
    assert instructions("USER") == ["{runAsUser}:{runAsGroup}".format(**pod["securityContext"])]


def test_the_settings_of_the_ray_cluster_load_and_fit_its_nodes(tmp_path):
    files, cluster, _ = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    (tmp_path / "api-key").write_text(KEY)
    (file := tmp_path / "config.toml").write_text(files["data"]["config.toml"].replace("/run/secrets/shardkeeper", "."))
    config, (nodes,) = load([file], image_environment()), cluster["spec"]["workerGroupSpecs"]
    gpus = nodes["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (config.cluster.ray_address, config.server.api_key) == ("auto", KEY)
    assert (config.shards.replicas, config.shards.tensor_parallel) == (nodes["replicas"], gpus)


def test_the_three_probes_pass_without_the_key(manifests, server):
    (container,) = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert [server.get(path).status_code for path in (*paths, "/status")] == [200, 200, 200, 401]


# The image's health check


def check_health(pid):
    return run(sys.executable, "-I", DEPLOY / "healthcheck.py", pid)


def test_the_health_check_finds_the_launcher_by_its_pid_or_by_its_parent(server):
    for pid in (server.process.pid, os.getpid()):
        code, output = check_health(pid)
        assert (code, json.loads(output)["state"]) == (0, "ready")


def test_the_health_check_does_not_take_another_listener_for_the_launcher(server):
    router = server.get("/status", headers={"Authorization": f"Bearer {KEY}"}).json()["router_pid"]
    code, output = check_health(router)
    assert (code, "no `launcher run` listens" in output) == (1, True)


@pytest.mark.parametrize(("bound", "asked"), [("0.0.0.0", "127.0.0.1"), ("::", "::1"), ("127.0.0.2", "127.0.0.2")])
def test_the_health_check_reaches_a_wildcard_address_over_loopback(monkeypatch, bound, asked):
    sockets = [
        SimpleNamespace(status=status, laddr=SimpleNamespace(ip=bound, port=port))
        for status, port in [(psutil.CONN_CLOSE, 81), (psutil.CONN_LISTEN, 80)]
    ]
    command = ["/opt/shardkeeper/bin/python", "/opt/shardkeeper/bin/launcher", "run"]
    launcher = SimpleNamespace(children=list, cmdline=lambda: command, net_connections=lambda kind: sockets)
    monkeypatch.setattr(psutil, "Process", lambda pid: launcher)
    assert runpy.run_path(str(DEPLOY / "healthcheck.py"))["find_address"](1) == (asked, 80)


def test_the_health_check_follows_a_server_with_tls_from_start_to_end(launch, tmp_path):
    def says(state):
        code, output = check_health(server.process.pid)
        return f'"state":"{state}"' in output and [code]

    fault = "while role == 'shard' and not triggered(): time.sleep(0.01)"
    server = launch({**write_certificate(tmp_path), "supervisor.drain_delay": 600}, fault=fault, wait=False)
    assert server.wait(lambda: says("starting")) == [1]
    server.trigger()
    assert server.wait(lambda: says("ready")) == [0]
    server.process.send_signal(signal.SIGTERM)
    assert server.wait(lambda: says("draining")) == [1]
    assert [each for each in server.events() if each["process"] == "router" and each["level"] != "info"] == []

    server.process.kill()
    server.wait_exit()
    code, output = check_health(server.process.pid)
    assert (code, output.startswith("no answer")) == (1, True)
