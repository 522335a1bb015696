"""Each dialect's grammar takes the calls that its models write, and its parser reads them however they are cut up."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from launcher.router.requests.constraints import build_grammar
from launcher.router.requests.request import Chat, Parameters, Request
from launcher.text.calls import CallParser
from launcher.text.codec import Codec
from launcher.text.template import ChatTemplate
from launcher.text.tools import Tools
from tests.support.checkpoints import EOS, byte_level_tokenizer

FUNCTIONS = [{"name": "say", "parameters": {"properties": {"text": {"type": "string"}}}}, {"name": "stop"}]
ARGUMENTS = json.dumps({"text": 'a "}" \\ {"name": "stop", "arguments": '})
SAY, STOP = f'{{"name": "say", "arguments": {ARGUMENTS}}}', '{"name": "stop", "arguments": {}}'
HERMES = f"Well.<tool_call>\n{SAY}\n</tool_call>\n<tool_call>\n{STOP}\n</tool_call>"
BOTH = [("say", ARGUMENTS), ("stop", "{}")]
CASES = {
    "untrained": ("", [], HERMES, "Well.", BOTH),
    "hermes": (
        "tools <tool_call>",
        ["<tool_call>", "</tool_call>", "<think>"],
        f"<think>{HERMES}",
        "<think>Well.",
        BOTH,
    ),
    "mistral": ("tools [TOOL_CALLS]", ["[TOOL_CALLS]"], f"[TOOL_CALLS] [{SAY}, {STOP}]", "", BOTH),
    "llama": ('tools ipython "parameters": ', [], SAY.replace("arguments", "parameters", 1), "", BOTH[:1]),
}


@pytest.fixture(params=CASES, scope="module")
def case(request):
    template, added, *rest = CASES[request.param]
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_tokens(added)
    return tokenizer, Codec(tokenizer, ChatTemplate(template, {})), *rest


def test_the_grammar(case):
    tokenizer, codec, text, content, _ = case
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=EOS)

    def accepts(answer, choice):
        grammar = build_grammar(Request("", [Chat([], Tools(FUNCTIONS, choice))], Parameters()), codec)
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(codec.encode(answer)) and matcher.is_accepting()

    assert accepts(text, "auto")
    assert accepts("No <tool> is needed.\n", "auto")
    assert accepts(text.removeprefix(content), "required")
    assert not accepts("No.", "required")
    assert not accepts(text.replace('"say"', '"shout"'), "auto")
    assert not accepts(text.replace(ARGUMENTS, '{"text": 1}'), "auto")


@given(st.lists(st.integers(0, 200), max_size=12))
def test_the_parser(case, cuts):
    _, codec, calling, *expected = case
    for text, (content, calls) in {calling: expected, '{"name <tool_': ('{"name <tool_', [])}.items():
        parser, said, found = CallParser(codec.dialect, [each["name"] for each in FUNCTIONS], ""), "", []
        for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
            more, deltas = parser.push(text[start:end], last=end is None)
            said += more
            for delta in deltas:
                found += [(delta.name, "")] * bool(delta.name)
                found[delta.number] = found[delta.number][0], found[delta.number][1] + delta.arguments
        assert (said, found) == (content, calls)
