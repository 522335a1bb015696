"""A chat template for each syntax of tool calls, and the means to put text through its grammar and its parser."""

import functools
import json
import re
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from launcher.router.answers.choice import ChoiceDecoder
from launcher.router.answers.events import merge_calls
from launcher.router.requests.constraints import build_constraint
from launcher.router.requests.prepared import PreparedCall, TextRules
from launcher.router.requests.request import Chat, Parameters, Request
from launcher.text.codec import Codec
from launcher.text.parsing.answer import Expectation
from launcher.text.stream import StopText
from launcher.text.template import ChatTemplate
from shard_proto.v1.engine_pb2 import Sampling, Token
from tests.support.checkpoints import EOS, byte_level_tokenizer

_TEMPLATE = """
{%- macro plain(value) %}{{ value if value is string else value | tojson }}{% endmacro %}
{%- macro marked(value) %}
    {%- if value is string %}<|"|>{{ value }}<|"|>
    {%- elif value is mapping %}{{ '{' }}
        {%- for key, each in value | dictsort %}{{ key }}:{{ marked(each) }}{{ ',' if not loop.last }}{% endfor %}}
    {%- elif value is sequence %}[{% for each in value %}{{ marked(each) }}{{ ',' if not loop.last }}{% endfor %}]
    {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:
    {%- if m.reasoning_content %}@THINK@{% endif %}
    {%- if m.role == 'assistant' and m.content %}@CONTENT@{% else %}{{ m.content }}{% endif %}
    {%- for call in m.tool_calls %}
        {%- set name = call.function.name %}{% set arguments = call.function.arguments %}
        {%- if loop.first %}@OPEN@{% else %}@BETWEEN@{% endif %}@CALL@{% if loop.last %}@CLOSE@{% endif %}
    {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:@PROMPT@{% endif %}"""
_MARKER = re.compile(r"<[|｜][^<>]*>|<\w+\|>|</?[\w:]+>|\[/?[A-Z_]+\]")


class Family(NamedTuple):
    """The parts are Jinja, in which a line's end is written as ¶."""

    call: str
    open: str = ""
    between: str = ""
    close: str = ""
    think: str = "<think>¶{{ m.reasoning_content }}¶</think>¶¶"
    content: str = "{{ m.content }}"
    prompt: str = ""
    is_parallel: bool = True

    @property
    def template(self):
        source = _TEMPLATE
        for part in ("call", "open", "between", "close", "think", "content", "prompt"):
            source = source.replace(f"@{part.upper()}@", getattr(self, part).replace("¶", "{{ '\\n' }}"))
        return source

    @property
    def markers(self):
        """Those that real tokenizers have as tokens."""
        text = "".join(part for part in self if isinstance(part, str))
        found = set(_MARKER.findall(text)) - {"</parameter>", "</function>", "</invoke>"}
        found = {each for each in found if "DSML" not in each}
        return sorted(found) + ["｜DSML｜"] * ("DSML" in text) + ['<|"|>'] * ("marked(" in text)


_JSON = "{{ arguments | tojson }}"
_NAMED = '{"name": "{{ name }}", "arguments": ' + _JSON + "}"
_EACH = "{% for key, value in arguments.items() %}"
_XML = (
    "<function={{ name }}>¶" + _EACH + "<parameter={{ key }}>¶{{ plain(value) }}¶</parameter>¶{% endfor %}</function>"
)
_DEEPSEEK = {"open": "<｜tool▁calls▁begin｜>", "close": "<｜tool▁calls▁end｜>"}
_MISTRAL_THINK = "[THINK]{{ m.reasoning_content }}[/THINK]"
FAMILIES = {
    "hermes": Family(f"<tool_call>¶{_NAMED}¶</tool_call>", between="¶"),
    "qwen_xml": Family(f"<tool_call>¶{_XML}¶</tool_call>", between="¶", prompt="<think>¶"),
    "llama_3": Family(_NAMED.replace('"arguments"', '"parameters"'), is_parallel=False),
    "llama_4": Family(
        "{{ name }}(" + _EACH + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})", "[", ", ", "]"
    ),
    "mistral_list": Family(_NAMED, "[TOOL_CALLS] [", ", ", "]", think=_MISTRAL_THINK),
    "mistral": Family("[TOOL_CALLS]{{ name }}[ARGS]" + _JSON, think=_MISTRAL_THINK),
    "glm": Family(
        "<tool_call>{{ name }}"
        + _EACH
        + "<arg_key>{{ key }}</arg_key><arg_value>{{ plain(value) }}</arg_value>{% endfor %}</tool_call>"
    ),
    "gemma_4": Family(
        "<|tool_call>call:{{ name }}{{ marked(arguments) }}<tool_call|>",
        think="<|channel>thought¶{{ m.reasoning_content }}¶<channel|>",
    ),
    "harmony": Family(
        "<|channel|>commentary to=functions.{{ name }} <|constrain|>json<|message|>" + _JSON,
        open="{% if m.content %}<|end|><|start|>assistant{% endif %}",
        think="<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
        content="<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>{{ m.content }}",
        is_parallel=False,
    ),
    "deepseek_3": Family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}¶```json¶" + _JSON + "¶```<｜tool▁call▁end｜>",
        between="¶",
        **_DEEPSEEK,
    ),
    "deepseek_3_1": Family(
        "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>", **_DEEPSEEK
    ),
    "deepseek_3_2": Family(
        '<｜DSML｜invoke name="{{ name }}">¶'
        + _EACH
        + '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">{{ plain(value) }}'
        + "</｜DSML｜parameter>¶{% endfor %}</｜DSML｜invoke>¶",
        open="<｜DSML｜function_calls>¶",
        close="</｜DSML｜function_calls>",
    ),
    "kimi_2": Family(
        "<|tool_call_begin|>functions.{{ name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        + _JSON
        + "<|tool_call_end|>",
        open="<|tool_calls_section_begin|>",
        close="<|tool_calls_section_end|>",
    ),
    "minimax": Family(
        '<invoke name="{{ name }}">¶'
        + _EACH
        + '<parameter name="{{ key }}">{{ plain(value) }}</parameter>¶{% endfor %}</invoke>¶',
        open="<minimax:tool_call>¶",
        close="</minimax:tool_call>",
        prompt="<think>¶",
    ),
}


def tokenizer_with(markers):
    """As in real ones, those with bars or brackets are special."""
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens([each for each in markers if "|" in each or each.startswith("[")])
    tokenizer.add_tokens([each for each in markers if tokenizer.token_to_id(each) is None])
    return tokenizer


def assistant(content="", calls=(), reasoning=""):
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    message["tool_calls"] = [
        {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return message


@functools.cache
def _compiled(template):
    return ChatTemplate(template, {})


def answer_text(family, *parts, **named_parts):
    """What a model of the family writes for this message. Only its template has a say in that."""
    prompt = _compiled(family.template).render([assistant(*parts, **named_parts)])
    turn = prompt.removeprefix("<|im_start|>assistant:").partition("<|im_end|>")[0]
    opened = family.prompt.replace("¶", "\n")
    return turn.removeprefix(opened) if turn.startswith(opened) else f"</think>\n\n{turn}"


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of names and arguments


class Speaker:
    """A tokenizer and a template, without a model."""

    def __init__(self, template, markers, special_tokens=None):
        self.tokenizer = tokenizer_with(markers)
        self.codec = Codec(self.tokenizer, ChatTemplate(template, special_tokens or {}))
        self.dialect = self.codec.dialect

    @functools.cached_property
    def vocabulary(self):
        return LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)

    @functools.cached_property
    def start(self):
        return self.dialect.start_after(self.codec.render([{"role": "user", "content": "Hi"}]))

    def tokens(self, text):
        return self.codec.encode(text, add_special_tokens=False)

    def constraint(self, tools, start=None, answer_format=None):
        request = Request("", [Chat([], tools)], Parameters(), format=answer_format)
        return build_constraint(request, self.codec, start or self.start)

    def matcher(self, constraint):
        matcher = LLMatcher(self.vocabulary, constraint.grammar, log_level=0)
        assert not matcher.get_error()
        return matcher

    def accepts(self, constraint, text):
        """Through the masks, as a shard would."""
        matcher = self.matcher(constraint)
        for token in [*self.tokens(text), EOS]:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return True

    def decoder(self, functions, start=None, *, separates=True, stops=()):
        expectation = Expectation(start or self.start, separates, functions)
        rules = TextRules(stops, (), StopText.LEFT_OUT, False, False, expectation)
        return ChoiceDecoder(PreparedCall("id", 0, 1, "", "", [], [], Sampling(), rules, None), 0, self.codec)

    def deltas(self, tokens, functions, start=None, **options):
        decoder = self.decoder(functions, start, **options)
        deltas = []
        for token in [*(Token(id=each) for each in tokens), Token(id=EOS, finish_reason="stop")]:
            deltas.append(decoder.push(token))
            if deltas[-1].finish:
                return deltas
        raise AssertionError("an end token finishes any answer")

    def parse(self, tokens, functions, start=None, **options):
        deltas = self.deltas(self.tokens(tokens) if isinstance(tokens, str) else tokens, functions, start, **options)
        calls = merge_calls([call for delta in deltas for call in delta.calls])
        return Parsed(
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.text for delta in deltas),
            [(call.name, _as_object(call.arguments)) for call in calls],
        )


def _as_object(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


@functools.cache
def speaker(name, *, has_marker_tokens=True):
    family = FAMILIES[name]
    return Speaker(family.template, family.markers if has_marker_tokens else [])
