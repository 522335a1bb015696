"""Each syntax's grammar takes the calls that its template writes, and its parser reads them back."""

import json
import random
from collections import defaultdict

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.text.grammar import Format
from launcher.text.parsing.cursor import Cursor
from launcher.text.syntax.frames import Start
from launcher.text.tools import Tools
from tests.support.agents.dialects import FAMILIES, Speaker, answer_text, speaker
from tests.support.checkpoints import EOS, TEMPLATE

PLAN = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Anything."},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["c", "f", "7"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "day": {"type": "string", "format": "date"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
        "urgent": {"type": "boolean"},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {
        "Stop": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 9}},
            "required": ["city"],
            "additionalProperties": False,
        }
    },
}
FUNCTIONS = [{"name": "plan", "parameters": PLAN}, {"name": "plan.b"}]
ARGUMENTS = {
    "text": ' a "}" \\ é🦒\n{"name": "plan.b", "arguments": <b>\n',
    "count": 7,
    "unit": "7",
    "code": "007",
    "note": None,
    "day": "2024-02-29",
    "stops": [{"city": "Zürich"}],
    "urgent": True,
}
THOUGHT = "I should\nplan."
AUTO = Tools(FUNCTIONS)
REQUIRED = Tools(FUNCTIONS, "required")
EVERY_SYNTAX = pytest.mark.parametrize("name", FAMILIES)
EITHER_TOKENIZER = pytest.mark.parametrize("has_marker_tokens", [True, False])


def calls_for(name):
    return [("plan", ARGUMENTS), ("plan.b", {})][: 1 + FAMILIES[name].is_parallel]


@EVERY_SYNTAX
def test_the_syntax_is_found_from_the_template(name):
    habits = speaker(name).dialect.habits
    assert (habits.syntax.name, habits.lists_tools, habits.writes_calls) == (name, True, True)


@EVERY_SYNTAX
@EITHER_TOKENIZER
@pytest.mark.parametrize("tools", [AUTO, REQUIRED], ids=["auto", "required"])
@pytest.mark.parametrize("reasoning", ["", THOUGHT])
def test_what_the_template_writes_is_allowed_and_read_back(name, has_marker_tokens, tools, reasoning):
    model = speaker(name, has_marker_tokens=has_marker_tokens)
    constraint = model.constraint(tools)
    text = answer_text(FAMILIES[name], calls=calls_for(name), reasoning=reasoning)
    assert model.accepts(constraint, text)
    assert model.parse(text, constraint.functions) == (reasoning, "", calls_for(name))


@EVERY_SYNTAX
@EITHER_TOKENIZER
def test_content_is_allowed_unless_a_call_is_required(name, has_marker_tokens):
    model = speaker(name, has_marker_tokens=has_marker_tokens)
    constraint = model.constraint(AUTO)
    calls = [] if name.startswith("llama") else calls_for(name)  # a call without a marker must stand first
    for made in ([], calls):
        text = answer_text(FAMILIES[name], "No <tool> or [1] is needed.", made, THOUGHT)
        assert model.accepts(constraint, text)
        assert model.parse(text, constraint.functions) == (THOUGHT, "No <tool> or [1] is needed.", made)
        assert not model.accepts(model.constraint(REQUIRED), text)


@EVERY_SYNTAX
@EITHER_TOKENIZER
@pytest.mark.parametrize(
    "change",
    [
        {"count": 10},
        {"count": "x"},
        {"count": ...},
        {"unit": "k"},
        {"code": "1234"},
        {"note": "too long"},
        {"day": "2024-13-01"},
        {"stops": [{"town": "x"}]},
        {"stops": [{"city": "x"}] * 3},
        {"other": 1},
    ],
    ids=str,
)
def test_arguments_that_break_the_schema_are_not_allowed(name, has_marker_tokens, change):
    model = speaker(name, has_marker_tokens=has_marker_tokens)
    arguments = {key: value for key, value in (ARGUMENTS | change).items() if value is not ...}
    assert not model.accepts(model.constraint(AUTO), answer_text(FAMILIES[name], calls=[("plan", arguments)]))


@EVERY_SYNTAX
def test_only_the_allowed_tools_can_be_called_and_as_often_as_allowed(name):
    model = speaker(name)

    def accepts(tools, *names):
        return model.accepts(model.constraint(tools), answer_text(FAMILIES[name], calls=[(each, {}) for each in names]))

    assert not accepts(AUTO, "plan.c")
    assert accepts(Tools(FUNCTIONS, allowed=["plan.b"]), "plan.b")
    assert not accepts(Tools(FUNCTIONS, allowed=["plan"]), "plan.b")
    assert not accepts(Tools(FUNCTIONS, parallel=False), "plan.b", "plan.b")


def write_at_random(model, constraint, seed):
    """Like a model with random weights, but one that likes to finish."""
    chance = random.Random(seed)
    matcher = model.matcher(constraint)
    closers = [token for text in ('"', "}", "]", "\n", "<", "/") for token in model.tokens(text)]
    closers += model.tokenizer.get_added_tokens_decoder()
    endings = ["\n</parameter>", "</parameter>", "</｜DSML｜parameter>", "</arg_value>", '"']
    tokens = []
    while EOS not in tokens[-1:]:
        assert len(tokens) < 3000
        mask = matcher.compute_logit_bias()
        allowed = [token for token, bias in enumerate(mask) if bias]
        assert allowed and not matcher.is_error(), model.codec.decode(tokens, with_special=True)
        preferred = [token for token in closers if mask[token]]
        picked = [chance.choice(preferred if preferred and chance.random() < 0.3 else allowed)]
        ending = model.tokens(chance.choice(endings))
        if chance.random() < 0.2 and matcher.validate_tokens(ending) == len(ending):
            picked = ending
        matcher.consume_tokens(picked)
        tokens += picked
    return tokens[:-1]


ODD_SCHEMAS = {
    "plan": PLAN,
    "anything": {"type": "object"},
    "a map": {"type": "object", "additionalProperties": {"type": "integer"}},
    "one of two shapes": {"anyOf": [{"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]},
    "a key that needs quotes": {"properties": {'a">b': {"type": "string"}}, "required": ['a">b']},
    "itself": {"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "additionalProperties": False},
    "unions": {
        "properties": {
            "a": {"type": ["string", "integer"]},
            "b": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "boolean"}}]},
            "c": {"anyOf": [{"enum": ["auto"]}, {"type": "integer", "minimum": 5}]},
            "d": {"type": "string", "pattern": "^a|b$", "maxLength": 4},
            "e": {"type": "string", "format": "ipv4"},
            "f": {},
            "g": {"type": "string", "minLength": 20},
        },
        "required": list("abcdefg"),
    },
}


@EVERY_SYNTAX
@pytest.mark.parametrize("kind", ODD_SCHEMAS)
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_the_schema(name, kind):
    model = speaker(name)
    schema = ODD_SCHEMAS[kind]
    constraint = model.constraint(Tools([{"name": "f", "parameters": schema}], "required"), Start.PAST_REASONING)
    assert not constraint.unenforced
    for seed in range(4):
        tokens = write_at_random(model, constraint, seed)
        _, text, calls = model.parse(tokens, constraint.functions, Start.PAST_REASONING)
        assert calls and not text, model.codec.decode(tokens, with_special=True)
        for _, arguments in calls:
            jsonschema.validate(arguments, {**schema, "type": "object"})


@EVERY_SYNTAX
@EITHER_TOKENIZER
def test_a_format_constrains_only_what_follows_the_reasoning(name, has_marker_tokens):
    model = speaker(name, has_marker_tokens=has_marker_tokens)
    answer_format = Format("", {"properties": {"a": {"type": "integer"}}, "type": "object"})
    for tools in (None, AUTO):
        constraint = model.constraint(tools, answer_format=answer_format)
        text = answer_text(FAMILIES[name], '{"a": 1}', reasoning=THOUGHT)
        assert model.accepts(constraint, text)
        assert model.parse(text, constraint.functions) == (THOUGHT, '{"a": 1}', [])
        assert not model.accepts(constraint, answer_text(FAMILIES[name], "No.", reasoning=THOUGHT))
    assert model.accepts(constraint, answer_text(FAMILIES[name], calls=calls_for(name), reasoning=THOUGHT))


@EVERY_SYNTAX
@EITHER_TOKENIZER
@pytest.mark.parametrize("separates", [True, False])
def test_a_call_that_is_quoted_in_the_reasoning_is_none(name, has_marker_tokens, separates):
    model = speaker(name, has_marker_tokens=has_marker_tokens)
    constraint = model.constraint(AUTO)
    thought = f"Perhaps {model.dialect.syntax.write([{'name': 'plan', 'arguments': {'count': 0}}])}, or not."
    text = answer_text(FAMILIES[name], calls=[("plan.b", {})], reasoning=thought)
    assert model.accepts(constraint, text)
    parsed = model.parse(text, constraint.functions, separates=separates)
    assert parsed.calls == [("plan.b", {})]
    assert parsed.reasoning == thought if separates else ", or not." in parsed.text


def test_a_marker_that_is_spelt_out_is_text():
    model = speaker("hermes")
    text = '<tool_call>\n{"name": "plan.b", "arguments": {}}\n</tool_call>'
    spelt = [token for character in text for token in model.tokens(character)]
    assert model.parse(spelt, model.constraint(AUTO).functions) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "<tool_call>not JSON</tool_call>"),
        ("hermes", '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        ("hermes", 'So: <tool_call>\n{"name": "pl'),
        ("llama_3", '{"name": "Ada", "age": 36}'),
        ("mistral", "[TOOL_CALLS]plan[ARGS] oh"),
        ("gemma_4", "<|tool_call>call:plan without braces<tool_call|>"),
        ("glm", "<tool_call>plan and then"),
    ],
)
def test_a_call_that_cannot_be_parsed_stays_text(name, text):
    model = speaker(name)
    assert model.parse(text, model.constraint(AUTO).functions) == ("", text, [])


@EVERY_SYNTAX
def test_a_long_argument_streams_as_it_comes(name):
    model = speaker(name)
    text = answer_text(FAMILIES[name], calls=[("plan", {"text": "the " * 100, "count": 1})])
    deltas = model.deltas(model.tokens(text), model.constraint(AUTO).functions)
    assert max(len(call.arguments) for delta in deltas for call in delta.calls) < 20


def test_a_template_without_tools_is_taught_one_syntax():
    model = Speaker(TEMPLATE, [])
    call = {"id": "1", "function": {"name": "plan.b", "arguments": {}}}
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "Well.", "tool_calls": [call]},
        {"role": "tool", "content": "done"},
    ]
    written = '<tool_call>\n{"name": "plan.b", "arguments": {}}\n</tool_call>'
    assert model.codec.render(messages, Tools(FUNCTIONS[1:])) == (
        '<|im_start|>user\nYou can call these functions:\n{"name": "plan.b"}\n\nTo call one, reply in this form:\n'
        '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}\n</tool_call>\n\nGo.<|im_end|>\n'
        f"<|im_start|>assistant\nWell.\n{written}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\ndone\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    constraint = model.constraint(AUTO)
    assert model.accepts(constraint, f"Well.\n{written}")
    assert model.parse(f"Well.\n{written}", constraint.functions) == ("", "Well.\n", [("plan.b", {})])


def events(model, functions, pieces, separates):
    """What the parser gives for these pieces of marked text, with neighbours of one kind joined."""
    parser = model.decoder(functions, separates=separates)._parser
    found = defaultdict(str)
    for number, piece in enumerate(pieces, 1):
        reasoning, text, calls, _ = parser.push(piece, last=number == len(pieces))
        found["reasoning"] += reasoning
        found["text"] += text
        for call in calls:
            found[call.number] += f"{call.id or ''}{call.name or ''}{call.arguments}"
    return {kind: text for kind, text in found.items() if text}


@EVERY_SYNTAX
@settings(max_examples=60)
@given(data=st.data(), has_marker_tokens=st.booleans(), separates=st.booleans())
def test_how_the_text_is_cut_never_changes_the_events(name, data, has_marker_tokens, separates):
    model = speaker(name, has_marker_tokens=has_marker_tokens)
    functions = model.constraint(AUTO).functions
    whole = answer_text(FAMILIES[name], data.draw(st.sampled_from(["", "So. "])), calls_for(name), THOUGHT)
    whole = model.dialect.marks(model.decoder(functions)._rules.expectation).mark(whole)
    place = st.integers(0, len(whole))
    # Stretches of a good answer, in any order, make every kind of bad one.
    stretches = data.draw(st.lists(st.tuples(place, place), max_size=4))
    text = whole[: data.draw(place | st.just(len(whole)))] + "".join(whole[start:end] for start, end in stretches)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    expected = events(model, functions, [text], separates)
    assert events(model, functions, pieces, separates) == expected
    assert events(model, functions, [*text, ""], separates) == expected


@EVERY_SYNTAX
@settings(max_examples=15)
@given(data=st.data())
def test_the_work_for_a_token_does_not_grow(name, data):
    """The parser's work is to match in what it holds, and to pass through its open generators."""
    model = speaker(name)
    tokens = model.tokens(answer_text(FAMILIES[name], calls=calls_for(name), reasoning=THOUGHT))
    start = data.draw(st.integers(0, len(tokens) - 1))
    repeated = data.draw(st.just(tokens[start : start + 3]) | st.sampled_from(" \n1[{<a\\").map(model.tokens))
    decoder = model.decoder(model.constraint(AUTO).functions)
    parser = decoder._parser
    for token in tokens[:start] + repeated * 600:
        parser.push(decoder._say(token), last=False)
        cursor: Cursor = parser._cursor
        assert len(cursor._text) < 400
        depth = 0
        generator = parser._parse
        while generator := generator.gi_yieldfrom:
            depth += 1
        assert depth < 10


def test_call_ids_are_those_that_the_template_can_read_back():
    def first_id(name):
        model = speaker(name)
        text = answer_text(FAMILIES[name], calls=[("plan.b", {})])
        deltas = model.deltas(model.tokens(text), model.constraint(AUTO).functions)
        return next(call.id for delta in deltas for call in delta.calls)

    assert first_id("kimi_2") == "functions.plan.b:0"
    assert first_id("hermes") == f"call_{first_id('mistral')}"
    call = {"id": "toolu_01-x", "function": {"name": "f", "arguments": {}}}
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"]},
    ]
    (calling, result), _ = speaker("mistral").dialect.habits.adapt(messages, None)
    assert calling["tool_calls"][0]["id"] == result["tool_call_id"]
    assert len(result["tool_call_id"]) == 9 and result["tool_call_id"].isalnum()


def test_arguments_are_typed_by_the_schema():
    model = speaker("qwen_xml")
    types = {"a": "string", "b": "integer", "c": ["string", "null"], "d": ["string", "number"], "e": "array"}
    schema = {"properties": {key: {"type": each} for key, each in types.items()}}
    functions = model.constraint(Tools([{"name": "f", "parameters": schema}])).functions

    def read(**texts):
        ((_, arguments),) = model.parse(answer_text(FAMILIES["qwen_xml"], calls=[("f", texts)]), functions).calls
        return json.dumps(arguments)

    assert read(a="7", b="7", c="null", d="1.5") == '{"a": "7", "b": 7, "c": null, "d": 1.5}'
    assert read(a="null", c="null and void", d="1.5 m") == '{"a": "null", "c": "null and void", "d": "1.5 m"}'
    assert read(e="[{'it\\'s': True}, None]") == '{"e": [{"it\'s": true}, null]}'
    assert read(a="Close with </parameter> inline.") == '{"a": "Close with </parameter> inline."}'
