"""What the [[key]] tables mean beside the rest of the config, and how they can contradict it."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from launcher.config.schema import Config, KeyConfig

SERVER_KEY_NAME = "server.api_key"  # what logs and metrics call that key


def model_grants(config: Config) -> dict[str, list[str]]:
    """For each name that `key.models` may list, the names that a request with that key may then give."""
    grants: dict[str, list[str]] = {}
    for model in config.models:
        grants |= dict.fromkeys(model.names, model.names)
        grants |= {adapter: [adapter] for adapter in model.adapters}
    for worker in config.routed_workers:
        grants[worker.name] = [worker.name, *worker.serves]
        grants |= {name: [name] for name in worker.serves}
    return grants


def mistakes_in_key(key: KeyConfig, grants: Mapping[str, list[str]]) -> Iterator[str]:
    if key.name == SERVER_KEY_NAME:
        yield f"a key cannot be named {SERVER_KEY_NAME}, which is what logs and metrics call that setting's key"
    if bool(key.key) == bool(key.key_file):
        yield f"key {key.name} needs exactly one of key and key_file"
    for name in key.models or ():
        if name not in grants:
            yield f"key {key.name} lists the model {name!r}, which is not served; {_advice_on_model(name, grants)}"


def names_given_twice(config: Config) -> Iterator[str]:
    for name, count in Counter(key.name for key in config.key).items():
        if count > 1:
            yield f"{count} keys are named {name}; give each its own name"


def secrets_given_twice(config: Config) -> Iterator[str]:
    """For a config whose key files have been read."""
    owners: defaultdict[str | None, list[str]] = defaultdict(list)
    owners[config.server.api_key].append(SERVER_KEY_NAME)
    for key in config.key:
        owners[key.key].append(f"key {key.name}")
    for names in owners.values():
        if len(names) > 1:
            yield f"{' and '.join(names)} have the same secret, so their requests could not be told apart"


def _advice_on_model(name: str, grants: Mapping[str, list[str]]) -> str:
    if near := difflib.get_close_matches(name, list(grants), n=1):
        return f"did you mean {near[0]!r}?"
    return f"these are: {', '.join(map(repr, grants)) or 'none'}; leave out models to allow all"
