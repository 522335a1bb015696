"""Histories and schemas as agents really send them."""

import pytest

from launcher.text.conversation import Habits
from launcher.text.schemas.relax import enforceable


def calling(arguments):
    call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("said", ["Go on.", [{"type": "image"}]])
def test_roles_still_alternate_when_a_user_speaks_after_a_result(said):
    history = [calling({}), {"role": "tool", "content": "7", "tool_call_id": "c"}, {"role": "user", "content": said}]
    turns, _ = Habits().adapt(history, None)
    assert [turn["role"] for turn in turns] == ["assistant", "user"]
    result = "<tool_response>\n7\n</tool_response>\n"
    assert turns[1]["content"] == (
        result + said if isinstance(said, str) else [{"type": "text", "text": result}, *said]
    )


@pytest.mark.parametrize(("arguments", "given"), [('{"a": "x', {"a": "x"}), ("nonsense", {}), ([1], {})])
def test_a_template_gets_an_object_for_a_call_that_was_cut_short(arguments, given):
    (turn,), _ = Habits(writes_calls=True).adapt([calling(arguments)], None)
    assert turn["tool_calls"][0]["function"]["arguments"] == given


@pytest.mark.parametrize("broken", [{"type": "str"}, {"type": "object", "properties": []}, {"$ref": "#/$defs/gone"}])
def test_a_malformed_property_leaves_the_others_enforced(broken):
    city = {"type": "string"}
    schema = {"type": "object", "properties": {"city": city, "odd": broken}, "required": ["city"]}
    enforced = enforceable(schema, strict=False)
    assert enforced.schema == {**schema, "properties": {"city": city, "odd": {}}}
    assert enforced.dropped == ["properties.odd"]
