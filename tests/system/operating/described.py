"""A client that checks every exchange against the OpenAPI document which the server serves."""

import json
import re
from typing import NamedTuple

import httpx
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match

_USUAL = Draft202012Validator.VALIDATORS
_COMPONENTS = "#/components/schemas/"


class Operation(NamedTuple):
    method: str
    path: str
    spec: dict

    def __repr__(self):
        return f"{self.method} {self.path}"

    @property
    def example(self):
        return (
            self.spec["requestBody"]["content"]["application/json"]["example"] if "requestBody" in self.spec else None
        )


def operations_in(document):
    paths = document["paths"]
    return [Operation(method.upper(), path, spec) for path in paths for method, spec in paths[path].items()]


def components_under(value, document):
    """The names of all that it refers to, directly or not."""
    names = set(re.findall(f'"{_COMPONENTS}(\\w+)"', json.dumps(value)))
    return names.union(*(components_under(document["components"]["schemas"][name], document) for name in names))


def events_in(stream):
    *blocks, rest = stream.split("\n\n")
    assert not rest, "the last event is not complete"
    return [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks if not block.startswith(":")]


class Checker:
    """It is stricter than the document, which lets a later release add fields, and leaves JSON in strings unchecked."""

    def __init__(self, document):
        self.met = set()  # the components that some value has fitted
        self._components = document["components"]["schemas"]
        keywords = {"$ref": self._reference, "properties": self._only_properties, "contentSchema": self._content}
        self._validator = validators.extend(Draft202012Validator, keywords)

    def check(self, value, schema):
        if error := best_match(self._validator(schema).iter_errors(value)):
            raise error

    def check_response(self, operation, response):
        assert str(response.status_code) in operation.spec["responses"], f"{operation}: {response} {response.text}"
        described = operation.spec["responses"][str(response.status_code)]
        assert [name for name in described.get("headers", ()) if name not in response.headers] == []
        if "content" not in described:
            assert not response.content
            return
        media_type = response.headers["content-type"].partition(";")[0]
        schema = described["content"][media_type]["schema"]
        if media_type == "text/event-stream":
            assert events_in(response.text)
            for event in events_in(response.text):
                self.check(event, schema)
        else:
            self.check(response.json() if media_type == "application/json" else response.text, schema)

    def _reference(self, validator, reference, value, _):
        name = reference.removeprefix(_COMPONENTS)
        errors = list(validator.descend(value, self._components[name]))
        if not errors:
            self.met.add(name)
        return errors

    def _only_properties(self, validator, properties, value, schema):
        yield from _USUAL["properties"](validator, properties, value, schema)
        yield from _USUAL["additionalProperties"](validator, schema.get("additionalProperties", False), value, schema)

    def _content(self, validator, schema, text, _):
        try:
            value = json.loads(text)
        except ValueError:
            return [ValidationError(f"{text!r} is not JSON")]
        return validator.descend(value, schema)


class DescribedClient:
    def __init__(self, server, key=None):
        self.document = server.get("/openapi.json").json()
        self.operations = {repr(operation): operation for operation in operations_in(self.document)}
        self.checker = Checker(self.document)
        self.url = server.url + self.document["servers"][0]["url"].removesuffix("/")
        self._http = server.http
        self._key = key

    def ask(self, route, status, body=None, *, key=..., headers=None, query=None, **in_path) -> httpx.Response:
        """The route is as the document has it. A body that the server takes must fit the document too."""
        operation = self.operations[str(route)]
        key = self._key if key is ... else key
        headers = {**({"authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        url = self.url + operation.path.format(**in_path)
        response = self._http.request(operation.method, url, json=body, headers=headers, params=query)
        assert status in (None, response.status_code), f"{operation}: {response} {response.text}"
        self.checker.check_response(operation, response)
        if body is not None and response.is_success:
            self.checker.check(body, operation.spec["requestBody"]["content"]["application/json"]["schema"])
        return response
