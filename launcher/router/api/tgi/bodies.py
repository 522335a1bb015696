"""TGI's request body, and the request that it comes to."""

import uuid
from typing import Annotated, Any, Literal

from pydantic import Field

from launcher.router.requests.constraints import regex_format, schema_format
from launcher.router.requests.errors import invalid
from launcher.router.requests.request import Parameters, Request, Stops, TokenCount, TopCount
from launcher.router.requests.validation import AcceptWholeFloat, Body
from launcher.text.grammar import Format

# These parameters have the same name and meaning in `Parameters`.
_SAME_MEANING = {"temperature", "top_k", "top_p", "seed", "repetition_penalty", "frequency_penalty", "stop"}


class _Grammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: Any

    def format(self) -> Format:
        if self.type == "regex":
            return regex_format("grammar", self.value)
        is_named = self.type == "json_schema" and isinstance(self.value, dict) and "schema" in self.value
        schema = self.value["schema"] if is_named else self.value
        return schema_format("grammar", schema)


class _Parameters(Body):
    max_new_tokens: TokenCount | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: TokenCount | None = None
    top_p: float = 1.0
    seed: Annotated[int, Field(ge=0), AcceptWholeFloat] | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    stop: Stops = []
    truncate: TokenCount | None = None
    grammar: _Grammar | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: TopCount = 0
    # These are not supported, but clients send the values that turn them off.
    best_of: Literal[1] = 1
    watermark: Literal[False] = False
    typical_p: Annotated[float, Field(ge=1, le=1)] = 1.0

    @property
    def samples(self) -> bool:
        """TGI decodes greedily unless one of these asks for sampling."""
        return self.do_sample or self.temperature != 1 or self.top_p != 1 or self.top_k is not None

    def translate(self) -> Parameters:
        values = self.model_dump(include=_SAME_MEANING)
        values["max_tokens"] = self.max_new_tokens
        if not self.samples:
            values["temperature"] = 0
        return Parameters.parse(values)


class GenerateBody(Body):
    inputs: str
    parameters: _Parameters = _Parameters()
    stream: bool = False

    def request(self, *, streamed: bool) -> Request:
        given = self.parameters
        if streamed and given.decoder_input_details:
            raise invalid("decoder_input_details", "is not supported in a stream")
        wants_logprobs = streamed or given.details or given.decoder_input_details
        return Request(
            id=f"tgi-{uuid.uuid4().hex}",
            prompt=self.inputs,
            parameters=given.translate(),
            logprobs=given.top_n_tokens if wants_logprobs else None,
            format=given.grammar.format() if given.grammar else None,
            score_prompt=given.decoder_input_details,
            keeps_stop=True,
            truncate=given.truncate,
        )
