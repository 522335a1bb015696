"""OpenAI's request bodies."""

import uuid
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from launcher.router.errors import invalid
from launcher.router.request import MAX_MESSAGES, Body, Chat, Parameters, Request, TokenCount, TopCount, at_most


class _StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class _Common(Parameters):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Literal[1] = 1
    # These do not change the result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None


class CompletionBody(_Common):
    prompt: Any
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1
    echo: Literal[False] = False

    def request(self) -> Request:
        prompt = self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            raise invalid("prompt", "should be a string or a list of token ids")
        return Request(f"cmpl-{uuid.uuid4().hex}", prompt, self, self.logprobs, self.model, default_max_tokens=16)


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    ):
        raise ValueError("should hold only text parts")
    return "\n".join(part["text"] for part in content)


class _Message(Body):
    model_config = ConfigDict(extra="allow")  # for the template: name, tool_call_id and the like

    role: Annotated[
        Literal["system", "user", "assistant", "tool"], BeforeValidator(lambda v: "system" if v == "developer" else v)
    ]
    content: Annotated[str, BeforeValidator(_text)]


class ChatBody(_Common):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        chat = Chat([message.model_dump() for message in self.messages])
        logprobs = self.top_logprobs if self.logprobs else None
        return Request(f"chatcmpl-{uuid.uuid4().hex}", chat, self, logprobs, self.model)
