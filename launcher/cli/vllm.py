"""The flags and variables of `vllm serve`, as settings."""

import argparse
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from launcher.cli.usage import UsageError
from launcher.wording import nearest

if TYPE_CHECKING:
    from launcher.config.sources import Override

_AMOUNT = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_DTYPES = {"half": "float16", "float": "float32"}


def _amount(text: str) -> str:
    match = _AMOUNT.fullmatch(text)
    if match:
        return str(int(float(match[1]) * _MULTIPLES[match[2]]))
    return "auto" if text == "-1" else text


_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "model": ("model.id", str),
    "revision": ("model.revision", str),
    "dtype": ("model.dtype", lambda name: _DTYPES.get(name, name)),
    "max-model-len": ("model.max_context", _amount),
    "chat-template": ("model.chat_template", str),
    "default-chat-template-kwargs": ("model.template_kwargs", str),
    "tensor-parallel-size": ("shards.tensor_parallel", str),
    "data-parallel-size": ("shards.replicas", str),
    "device": ("shards.device", str),
    "gpu-memory-utilization": ("shards.gpu_memory_fraction", str),
    "max-num-seqs": ("shards.max_batch_size", str),
    "max-num-batched-tokens": ("shards.max_step_tokens", _amount),
    "host": ("server.host", str),
    "port": ("server.http_port", str),
    "api-key": ("server.api_key", str),
    "ssl-certfile": ("server.tls_cert", str),
    "ssl-keyfile": ("server.tls_key", str),
    "allowed-origins": ("server.cors_origins", str),
    "root-path": ("server.root_path", str),
    "otlp-traces-endpoint": ("log.otlp_endpoint", str),
}
_SWITCHES = {
    "enforce-eager": ("shards.cuda_graphs", False),
    "no-enable-prefix-caching": ("shards.prefix_cache_tokens", 0),
}
_LISTS = {
    "served-model-name": "model.served_name",
    "allowed-media-domains": "server.image_hosts",
    "lora-modules": "model.adapters",
}
# Any other value of these would change the result, and cannot be honoured.
_ONLY_VALUES = {
    "pipeline-parallel-size": ("1",),
    "kv-cache-dtype": ("auto",),
    "load-format": ("auto", "safetensors", "pt", "gguf"),
    "tokenizer-mode": ("auto", "hf"),
    "config-format": ("auto", "hf"),
    "generation-config": ("auto", "vllm"),
    "scheduling-policy": ("fcfs", "priority"),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
}
_FROM_THE_TEMPLATE = "the syntax is found from the chat template"
_ALWAYS_ON = "that is always on"
_ANY_ADAPTER = "adapters of any rank load as requests name them"
_LOGGING = "log.level decides what is logged"
_NEEDLESS_SWITCHES = {
    "enable-auto-tool-choice": _ALWAYS_ON,
    "enable-prefix-caching": _ALWAYS_ON,
    "enable-chunked-prefill": _ALWAYS_ON,
    "enable-prompt-tokens-details": _ALWAYS_ON,
    "enable-request-id-headers": _ALWAYS_ON,
    "enable-lora": _ALWAYS_ON,
    "fully-sharded-loras": "each rank holds its share of an adapter",
    "enable-reasoning": _FROM_THE_TEMPLATE,
    "async-scheduling": "steps overlap wherever they can",
    "no-enforce-eager": "CUDA graphs are on by default",
    "disable-custom-all-reduce": "ranks always use NCCL's",
    "trust-remote-code": "no code from a checkpoint is ever run",
    "disable-log-requests": _LOGGING,
    "enable-log-requests": _LOGGING,
    "no-enable-log-requests": _LOGGING,
    "disable-log-stats": _LOGGING,
    "disable-uvicorn-access-log": _LOGGING,
}
_NEEDLESS_VALUES = {
    "tool-call-parser": _FROM_THE_TEMPLATE,
    "reasoning-parser": _FROM_THE_TEMPLATE,
    "chat-template-content-format": "the form is found from the chat template",
    "guided-decoding-backend": "llguidance enforces every format",
    "structured-outputs-config": "llguidance enforces every format",
    "distributed-executor-backend": "the launcher starts the ranks itself",
    "max-loras": _ANY_ADAPTER,
    "max-cpu-loras": _ANY_ADAPTER,
    "max-lora-rank": _ANY_ADAPTER,
    "lora-dtype": "adapters follow model.dtype",
    "swap-space": "a request that loses its cache is computed again",
    "block-size": "the back end chooses the size of a page",
    "seed": "a request's own seed makes it repeatable",
    "max-logprobs": "a request may ask for up to 20",
    "uvicorn-log-level": _LOGGING,
}
# With these, vLLM rounds float weights as they load. Each has the nearest value of `model.quantize`.
_ROUNDING_METHODS = {"fp8": "int8", "bitsandbytes": "int4"}
# These only name a checkpoint's format. vLLM adds its kernel's name to some, as in awq_marlin.
_STORED_METHODS = re.compile(r"none|(auto_)?(awq|gptq)(_\w+)?|modelopt(_\w+)?|compressed-tensors|auto-round|mxfp4|gguf")
_SHORT_NAMES = {
    "tensor-parallel-size": "-tp",
    "data-parallel-size": "-dp",
    "pipeline-parallel-size": "-pp",
    "quantization": "-q",
}
_SAMPLING_OVERRIDES = "override-generation-config"
_LISTED_FLAGS = (*_SETTINGS, "quantization", *_LISTS, *_SWITCHES)

HELP = "vLLM's flags: " + ", ".join(f"--{name}" for name in _LISTED_FLAGS) + ". See docs/vllm.md."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def from_flags(arguments: Sequence[str]) -> tuple[list["Override"], list[str]]:
    """The settings, and a note for each flag that needs no counterpart."""
    parsed, unknown = _parser().parse_known_args(list(map(_with_dashes, arguments)))
    if unknown:
        flag = next((each.partition("=")[0] for each in unknown if each.startswith("-")), None)
        if not flag:
            raise UsageError("give one model")
        meant = nearest(flag, _LISTED_FLAGS)
        advice = f"did you mean --{meant}? If not, see" if meant else "see"
        raise UsageError(f"{flag} has no counterpart here; {advice} docs/vllm.md")
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    if "MODEL" in given:
        given["model"] = given["MODEL"]
    if "model" not in given:
        raise UsageError("give a model, before any flag that takes a list")
    if given["model"].endswith(".toml"):
        raise UsageError(f"serve takes a model; for a config file, use `launcher run {given['model']}`")
    for name, allowed in _ONLY_VALUES.items():
        if given.get(name, allowed[0]) not in allowed:
            raise UsageError(f"--{name} {given[name]} is not supported; only {' or '.join(allowed)} is")
    needless = _NEEDLESS_SWITCHES | _NEEDLESS_VALUES
    notes = [f"--{name} is not needed: {needless[name]}" for name in given if name in needless]
    if "quantization" in given:
        notes.append(_quantization_note(given["quantization"].lower()))
    return list(_overrides(given)), notes


def setting_for(flag_name: str) -> str | None:
    return _SETTINGS[flag_name][0] if flag_name in _SETTINGS else None


def from_environment(environment: Mapping[str, str]) -> list["Override"]:
    key = environment.get("VLLM_API_KEY")
    return [("server.api_key", key, "VLLM_API_KEY")] if key else []


def _parser() -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("MODEL", nargs="?")
    for name in (*_SETTINGS, *_ONLY_VALUES, *_NEEDLESS_VALUES, _SAMPLING_OVERRIDES, "quantization"):
        short_names = [_SHORT_NAMES[name]] if name in _SHORT_NAMES else []
        parser.add_argument(f"--{name}", *short_names, dest=name)
    for name in (*_SWITCHES, *_NEEDLESS_SWITCHES):
        parser.add_argument(f"--{name}", dest=name, action="store_const", const=True)
    for name in _LISTS:
        parser.add_argument(f"--{name}", dest=name, nargs="+", action="extend" if name == "lora-modules" else "store")
    return parser


def _with_dashes(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def _overrides(given: Mapping[str, Any]) -> Iterator["Override"]:
    for name, value in given.items():
        flag = f"--{name}"
        if name in _SETTINGS:
            setting, convert = _SETTINGS[name]
            yield setting, convert(value), flag
        elif name in _SWITCHES:
            yield *_SWITCHES[name], flag
        elif name == "served-model-name":
            yield _LISTS[name], value[0], flag
            yield "model.aliases", value[1:], flag
        elif name == "lora-modules":
            yield _LISTS[name], _adapters(value), flag
        elif name in _LISTS:
            yield _LISTS[name], value, flag
        elif name == "quantization" and value.lower() in _ROUNDING_METHODS:
            yield "model.quantize", _ROUNDING_METHODS[value.lower()], flag
    if "generation-config" in given or _SAMPLING_OVERRIDES in given:
        yield "model.sampling", _sampling(given), f"--{_SAMPLING_OVERRIDES}"


def _adapters(modules: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for module in modules:
        name, _, path = module.partition("=")
        if module.lstrip().startswith("{"):
            try:
                fields = json.loads(module)
                name, path = fields["name"], fields["path"]
            except (ValueError, KeyError):
                name = path = ""
        if not all(each and isinstance(each, str) for each in (name, path)):
            raise UsageError(f"--lora-modules takes name=path, or JSON with a name and a path, not {module!r}")
        if name in adapters:
            raise UsageError(f"--lora-modules has two adapters named {name!r}")
        adapters[name] = path
    return adapters


def _quantization_note(method: str) -> str:
    if method in _ROUNDING_METHODS:
        return (
            f"--quantization {method} sets model.quantize = {_ROUNDING_METHODS[method]}, which rounds float weights to "
            "the same width; a quantised checkpoint needs no flag"
        )
    if _STORED_METHODS.fullmatch(method):
        return "--quantization is not needed: the format is found from the checkpoint"
    raise UsageError(f"--quantization {method} is not supported; see docs/formats/quantisation.md")


def _sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {
            "from_model": given.get("generation-config") != "vllm",
            **json.loads(given.get(_SAMPLING_OVERRIDES, "{}")),
        }
    except (ValueError, TypeError):
        raise UsageError(f"--{_SAMPLING_OVERRIDES} should be a JSON object") from None
