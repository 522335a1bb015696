"""OpenAI's request bodies, and the requests that they come to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator

from launcher.router.api.openai.formats import FormatFields
from launcher.router.api.openai.messages import Message
from launcher.router.api.openai.tools import Tool, read_tools
from launcher.router.requests.chats import (
    Effort,
    Function,
    TemplateKwargs,
    ToolChoice,
    check_parts,
    template_variables,
    text_part,
)
from launcher.router.requests.errors import invalid
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.request import (
    MAX_CHOICES,
    MAX_INT32,
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Encoding,
    Parameters,
    Priority,
    Prompt,
    Request,
    TokenCount,
    TokenCountOrZero,
    TokenIds,
    TopCount,
)
from launcher.router.requests.validation import AcceptWholeFloat, Body, DescribedAs, LooseBody, at_most
from launcher.text.stream import StopText
from launcher.text.template import PromptOptions

_DEFAULT_COMPLETION_TOKENS = 16
_TGI_MODEL = "tgi"  # the name that TGI's clients give


class Style(NamedTuple):
    """What a body says about the form of its answer."""

    is_chat: bool
    stream: bool
    ends_with_usage: bool
    always_has_usage: bool
    has_token_ids: bool
    names_tokens_by_id: bool
    alternatives: int | None  # beside each token's log-probability; None for no log-probabilities at all
    prompt_alternatives: int | None  # the same for `prompt_logprobs`
    only_echoes: bool  # one token is generated so that the prompt is scored, and is left out
    has_reasoning: bool = True
    has_function_call: bool = False  # the older form, in place of tool_calls


def read_completion(bench: Workbench, body: bytes) -> Request:
    return bench.parse(CompletionBody, body).request(bench)


def read_chat(bench: Workbench, body: bytes) -> Request:
    return bench.parse(ChatBody, body).request(bench)


class _StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class _CommonBody(Parameters, FormatFields):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), AcceptWholeFloat] = 1
    resume_token_ids: Annotated[list[TokenIds], Field(fail_fast=True), at_most(MAX_CHOICES)] = []
    # These are vLLM's.
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: TopCount | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, le=MAX_INT32), AcceptWholeFloat] | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str = ""
    priority: Priority | None = None
    # These do not change the result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    request_id: Any = None
    spaces_between_special_tokens: Any = None

    def _style(self, alternatives: int | None, *, is_chat: bool) -> Style:
        return Style(
            is_chat=is_chat,
            stream=self.stream,
            ends_with_usage=self.stream_options.include_usage,
            always_has_usage=self.stream_options.continuous_usage_stats,
            has_token_ids=self.return_token_ids,
            names_tokens_by_id=self.return_tokens_as_token_ids,
            alternatives=alternatives,
            prompt_alternatives=None if self.stream else self.prompt_logprobs,
            only_echoes=self.max_tokens == 0,
        )

    def _request_for(self, prompts: Sequence[Prompt], style: Style, bench: Workbench, *, echo: bool = False) -> Request:
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"{len(prompts)} prompts times n = {self.n} is more than {MAX_CHOICES} choices")
        if self.resume_token_ids and not self.stream:
            raise invalid("resume_token_ids", "is only for a stream")
        if self.prompt_logprobs and self.stream:
            raise invalid("prompt_logprobs", "is not supported in a stream")
        counts = [count for count in (style.alternatives, style.prompt_alternatives) if count is not None]
        default_max_tokens = 1 if style.only_echoes else _DEFAULT_COMPLETION_TOKENS
        return Request(
            "chatcmpl" if style.is_chat else "cmpl",
            prompts,
            parameters=self,
            n=self.n,
            style=style,
            logprobs=max(counts, default=None),
            model=self.model,
            default_max_tokens=None if style.is_chat else default_max_tokens,
            format=self.format(),
            echo=echo,
            score_prompt=style.prompt_alternatives is not None or (echo and style.alternatives is not None),
            stop_text=StopText.KEPT if self.include_stop_str_in_output else StopText.LEFT_OUT,
            shows_special_tokens=not self.skip_special_tokens,
            encoding=self._encoding(bench.model.plan.max_context),
            cache_salt=self.cache_salt,
            priority=self.priority,
            resumed=self.resume_token_ids,
        )

    def _encoding(self, max_context: int) -> Encoding:
        truncate = self.truncate_prompt_tokens
        if truncate == 0:
            raise invalid("truncate_prompt_tokens", "should be positive, or -1 for as many as fit, got 0")
        if truncate == -1:
            truncate = max(1, max_context - (self.max_tokens or 1))
        return Encoding(self.add_special_tokens, truncate, keeps_start=self.truncation_side == "right")


class CompletionBody(_CommonBody):
    prompt: Annotated[Any, DescribedAs(str | TokenIds | list[str | TokenIds])]
    max_tokens: TokenCountOrZero | None = None
    logprobs: TopCount | None = None
    best_of: int | None = None
    echo: bool = False
    suffix: Literal[""] = ""

    def request(self, bench: Workbench) -> Request:
        prompts = self._prompts()
        if self.best_of not in (None, 1, self.n):
            raise invalid("best_of", f"is not supported unless it equals n, got {self.best_of}")
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "should be greater than or equal to 1, got 0; only echo can do without")
        return self._request_for(prompts, self._style(self.logprobs, is_chat=False), bench, echo=self.echo)

    def _prompts(self) -> list[Prompt]:
        if _is_one_prompt(self.prompt):
            return [self.prompt]
        # A longer list is refused for its length, so there is no need to look through it.
        if isinstance(self.prompt, list) and all(map(_is_one_prompt, self.prompt[: MAX_CHOICES + 1])):
            return self.prompt
        raise invalid("prompt", "should be a string, a list of token ids, or a list of those")


def _is_one_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return set(map(type, value)) <= {int}  # by exact type, since a bool is an int too
    return isinstance(value, str)


class _Reasoning(LooseBody):
    effort: Effort | None = None
    enabled: bool | None = None


class _Thinking(LooseBody):
    type: str = "enabled"


class ChatFields(Body):
    """All that decides a chat's prompt."""

    model: str | None = None
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]
    tools: Annotated[list[Tool], at_most(MAX_TOOLS)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], at_most(MAX_TOOLS)] = []  # the older form of tools
    function_call: ToolChoice = "auto"
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning = _Reasoning()  # as clients of gateways send it
    enable_thinking: bool | None = None  # as those of Qwen's API do
    thinking: _Thinking | bool | None = None  # as those of DeepSeek's and GLM's do
    chat_template_kwargs: TemplateKwargs = {}
    documents: list[Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tool_prompt: str = ""  # TGI's

    @model_validator(mode="before")
    @classmethod
    def _check_parts_of_all_messages(cls, data: Any) -> Any:
        check_parts("messages", data.get("messages"), "content", "tool_calls")
        return data

    def chat(self) -> Chat:
        if self.functions and self.tools:
            raise invalid("functions", "cannot be combined with tools")
        if self.functions:
            tools = read_tools(self.functions, self.function_call, parallel=False)
        else:
            functions = [tool.function for tool in self.tools]
            tools = read_tools(functions, self.tool_choice, parallel=self.parallel_tool_calls)
        messages = [message.for_template() for message in self.messages]
        if self.tool_prompt and tools and tools.choice != "none":
            addition = f"\n---\n{self.tool_prompt}"
            messages[-1]["content"] += addition if isinstance(messages[-1]["content"], str) else [text_part(addition)]
        images = [url for message in self.messages for url in message.image_urls]
        return Chat(messages, tools, images, self._options(messages[-1]))

    def _thinks(self) -> bool | None:
        thinking = self.thinking.type != "disabled" if isinstance(self.thinking, _Thinking) else self.thinking
        given = [each for each in (self.reasoning.enabled, self.enable_thinking, thinking) if each is not None]
        return given[0] if given else None

    def _options(self, last_message: dict[str, Any]) -> PromptOptions:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be combined with add_generation_prompt")
        continues = self.continue_final_message
        if continues is None and self.add_generation_prompt is None and self.model == _TGI_MODEL:
            continues = last_message["role"] == "assistant" and "tool_calls" not in last_message
        effort = self.reasoning_effort or self.reasoning.effort
        variables = template_variables(effort, self.chat_template_kwargs, self._thinks())
        if self.documents is not None:
            variables["documents"] = self.documents
        return PromptOptions(variables, self.add_generation_prompt is not False, bool(continues))


class ChatBody(_CommonBody, ChatFields):
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    include_reasoning: bool = True
    separate_reasoning: bool | None = None  # by default, as model.reasoning says
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = []
    # These are only hints.
    verbosity: Any = None
    prediction: Any = None

    def request(self, bench: Workbench) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        style = self._style(self.top_logprobs if self.logprobs else None, is_chat=True)
        style = style._replace(has_reasoning=self.include_reasoning, has_function_call=bool(self.functions))
        request = self._request_for([self.chat()], style, bench)
        return replace(request, separates_reasoning=self.separate_reasoning if self.include_reasoning else True)
