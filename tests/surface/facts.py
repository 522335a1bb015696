"""The public surface as lines of text, one fact to a line.

`released.txt` holds the facts of every release. To add those of a new one: python -m tests.surface.facts
"""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

import typer
from google.protobuf import descriptor_pb2
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import AliasChoices

import launcher
from launcher.cli import app, tgi
from launcher.config.schema import SECTIONS
from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.api.tgi.bodies import GenerateBody
from launcher.router.metrics import Metrics
from shard_proto.v1 import inference_pb2, inference_pb2_grpc
from shard_proto.v1.control_pb2 import View
from tests.support import checkpoints
from tests.support.server import Server, command

RELEASED = Path(__file__).with_name("released.txt")

_GREEDY = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
_COMPLETION = {"prompt": "a", "logprobs": 1, **_GREEDY}
_CHAT = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 1, **_GREEDY}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_TGI = {"inputs": "a", "parameters": {"max_new_tokens": 2, "details": True, "top_n_tokens": 1}}
# A name for the case, the method, the path and the body. The served name must be "tiny".
_CALLS = [
    ("", "GET", "/livez", None),
    ("", "HEAD", "/livez", None),
    ("", "GET", "/health", None),
    ("", "HEAD", "/health", None),
    ("", "GET", "/status", None),
    ("", "GET", "/metrics", None),
    ("", "GET", "/info", None),
    ("", "GET", "/v1/models", None),
    ("", "GET", "/v1/models/tiny", None),
    ("", "POST", "/v1/completions", _COMPLETION),
    ("streamed", "POST", "/v1/completions", _COMPLETION | _STREAMED),
    ("invalid", "POST", "/v1/completions", _COMPLETION | {"temperature": -1}),
    ("of another model", "POST", "/v1/completions", _COMPLETION | {"model": "another"}),
    ("", "POST", "/v1/chat/completions", _CHAT),
    ("streamed", "POST", "/v1/chat/completions", _CHAT | _STREAMED),
    ("", "POST", "/", _TGI),
    ("", "POST", "/generate", _TGI),
    ("invalid", "POST", "/generate", {"inputs": 1}),
    ("", "POST", "/generate_stream", _TGI),
    ("", "POST", "/tokenize", {"inputs": "a"}),
]
# Alerts match on the values of these labels.
_CLOSED_LABELS = ("cause", "process", "outcome")


def commands():
    root = typer.main.get_command(app)
    for name, each in {"launcher": root, **root.commands}.items():
        yield f"command {name}"
        for parameter in each.params:
            if parameter.param_type_name == "argument":
                continue
            for flag in parameter.opts:
                yield f"command {name} {flag} defaults to {parameter.default!r}"
            if parameter.envvar:
                yield f"command {name} reads {parameter.envvar}"
    for flag in (word.strip(",.") for word in tgi.HELP.split() if word.startswith("--")):
        yield f"command run {flag}"


def config_keys():
    for section, model in SECTIONS.items():
        schemas = model.model_json_schema(by_alias=False)["properties"]
        for key, field in model.model_fields.items():
            aliases = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else []
            for name in {key, *aliases}:
                default = "nothing" if field.is_required() else json.dumps(field.default)
                yield f"config {section}.{name} defaults to {default}"
                for choice in schemas[key].get("enum", ()):
                    yield f"config {section}.{name} takes {choice}"


def python_api():
    for name in launcher.__all__:
        yield f"python {name}"
        value = getattr(launcher, name)
        if inspect.isfunction(value):
            yield from _parameters(name, value)
        elif inspect.isclass(value):
            yield from _members(name, value)
    yield from (f"python ClientError.{name}" for name in vars(launcher.ClientError("UNAVAILABLE", "")))
    yield from (f"python StartError.{name}" for name in vars(launcher.StartError("")))
    for name in vars(inference_pb2_grpc):
        if "Inference" in name:
            yield f"python shard_proto.v1.inference_pb2_grpc.{name}"


def _members(name, owner):
    for base in owner.__mro__[1:]:
        if issubclass(base, BaseException):
            yield f"python {name} is a {base.__name__}"
    if dataclasses.is_dataclass(owner):
        yield from (f"python {name}.{field.name}" for field in dataclasses.fields(owner))
        return
    for member, function in inspect.getmembers(owner, inspect.isfunction):
        if not member.startswith("_") or member in ("__init__", "__call__"):
            yield f"python {name}.{member}"
            yield from _parameters(f"{name}.{member}", function)
        elif member in ("__enter__", "__exit__"):
            yield f"python {name}.{member}"


def _parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self":
            continue
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"python {name} takes any {parameter.kind.description} argument"
            continue
        yield f"python {name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"python {name} takes {parameter.name} at position {index}"
        if parameter.default is not parameter.empty:
            yield f"python {name} takes {parameter.name}, by default {parameter.default!r}"


def proto():
    type_names = descriptor_pb2.FieldDescriptorProto.Type
    for message in inference_pb2.DESCRIPTOR.message_types_by_name.values():
        yield f"proto {message.full_name}"
        for field in message.fields:
            kind = field.message_type.name if field.message_type else type_names.Name(field.type)
            label = "repeated" if field.is_repeated else "optional" if field.has_presence else "plain"
            yield f"proto {field.full_name} = {field.number}, {label} {kind}"
    for service in inference_pb2.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            result = f"stream {method.output_type.name}" if method.server_streaming else method.output_type.name
            yield f"proto {method.full_name}({method.input_type.name}) returns {result}"


def request_fields():
    for route, body in (("/v1/completions", CompletionBody), ("/v1/chat/completions", ChatBody), ("/", GenerateBody)):
        schema = body.model_json_schema()
        yield from (f"request {route} takes {path}" for path in _fields(schema, schema.get("$defs", {}), ""))


def _fields(schema, definitions, prefix):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for name, inner in schema.get("properties", {}).items():
        yield prefix + name
        yield from _fields(inner, definitions, f"{prefix}{name}.")
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from _fields(inner, definitions, prefix)


def routes(server):
    for case, method, path, body in _CALLS:
        response = server.http.request(method, server.url + path, json=body)
        name = f"route {method} {path} {case}".strip()
        content_type = response.headers["content-type"].partition(";")[0]
        yield f"{name} answers {response.status_code} with {content_type}"
        if content_type == "text/event-stream":
            answers = [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data: {")]
        else:
            answers = [response.json()] if content_type == "application/json" and response.content else []
        for answer in answers:
            yield from (f"{name} has {path}" for path in _paths(answer))


def _paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, prefix)
    elif isinstance(value, dict) and prefix != "choices.logprobs.top_logprobs.":  # whose keys are tokens
        for key, inner in value.items():
            yield prefix + key
            yield from _paths(inner, f"{prefix}{key}.")


def metrics(server):
    """After `routes`, since some series appear with the first request."""
    readings = dict.fromkeys(["memory_used", "memory_total", "utilization", "temperature", "power"], 1)
    troubled = View(
        gpus=[{"uuid": "GPU-0", "xids": {79: 1}, **readings}],
        status={"remedies": [{"setting": "shards.attention", "value": "sdpa"}], "workers": [{"name": "w"}]},
    )
    only_with_gpus_and_workers = generate_latest(Metrics(lambda: troubled, "", local=True).registry).decode()
    for text in (server.get("/metrics").text, only_with_gpus_and_workers):
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                yield f"metric {sample.name} is of a {family.type}"
                for label, value in sample.labels.items():
                    yield f"metric {sample.name} has {label}"
                    if label in _CLOSED_LABELS:
                        yield f"metric {sample.name} has {label}={value}"


def log_lines(server):
    """After `routes`, which has requests logged."""
    server.wait_event("request finished")
    for name in ("starting", "plan", "replica ready", "ready", "request finished"):
        yield from (f"log {name!r} has {field}" for field in server.events(name)[0])


def check_report(model):
    report = json.loads(command("check", "--model", model, "--set", "shards.device=cpu", "--json").stdout)
    report["plan"].pop("rejected")  # its keys depend on the machine
    for group in report["plan"]["groups"]:
        group.pop("rejected")
    yield from (f"check --json has {path}" for path in _paths(report))


def without_a_server():
    return {*commands(), *config_keys(), *python_api(), *proto(), *request_fields()}


def of_a_server(server, model):
    return {*routes(server), *metrics(server), *log_lines(server), *check_report(model)}


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoints.make(Path(folder, "model"), "llama")
        with Server(model, Path(folder), {"model.served_name": "tiny"}, quiet=True) as server:
            facts = without_a_server() | of_a_server(server.wait_ready(), model)
    RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(facts | set(RELEASED.read_text().splitlines()))))


if __name__ == "__main__":
    main()
