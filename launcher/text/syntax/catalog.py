"""The syntaxes of tool calls that models are known to write."""

from launcher.text.syntax.calls import CallSyntax, IdStyle, KeyedArguments, MarkedArguments
from launcher.text.syntax.patterns import Pattern, Slot, Tag, either, tolerating

NAME = Slot.NAME
KEY = Slot.KEY
_LFM_HINTS = ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: [")


def _named(arguments_key: Pattern = '"arguments"', name_key: str = '"name"') -> Pattern:
    """The start of a JSON object that holds a call, after its brace."""
    return (name_key, ": ", '"', NAME, '"', ", ", arguments_key, ": ")


def _json_list(name: str, opener: str, closer: str = "", hints: tuple[str, ...] = ()) -> CallSyntax:
    return CallSyntax(
        name, (Tag(opener, "["),), head=("{", _named()), tail="}", between=", ", closer=("]", closer), hints=hints
    )


def _xml(name: str, tag: str, padding: str, *other_openers: Tag) -> CallSyntax:
    opening = ("\n", "<function=")
    return CallSyntax(
        name,
        openers=(Tag(f"<{tag}>", opening), *other_openers),
        head=(NAME, ">\n"),
        arguments=KeyedArguments(("<parameter=", KEY, ">"), "</parameter>", separator="\n", padding=padding),
        tail="\n</function>",
        between=(f"\n</{tag}>\n<{tag}>", opening),
        closer=f"\n</{tag}>",
    )


def _deepseek(name: str, head: Pattern, tail: str = "") -> CallSyntax:
    return CallSyntax(
        name,
        openers=(Tag("<｜tool▁calls▁begin｜>"),),
        head=("<｜tool▁call▁begin｜>", head),
        tail=(tail, "<｜tool▁call▁end｜>"),
        between="\n",
        closer="<｜tool▁calls▁end｜>",
    )


def _dsml(name: str, block: str, prefix: str = "") -> CallSyntax:
    tag = f"｜DSML｜{prefix}"

    def key(is_string: str) -> Pattern:
        return (f'<{tag}parameter name="', KEY, f'" string="{is_string}">')

    return CallSyntax(
        name,
        openers=(Tag(f"<{tag}{block}>", "\n"),),
        head=(f'<{tag}invoke name="', NAME, '"', either(">\n", tolerated=("",))),
        arguments=KeyedArguments(key("true"), f"</{tag}parameter>", separator="\n", json_key=key("false")),
        tail=either(f"\n</{tag}invoke>", tolerated=("/>",)),
        between="\n",
        closer=f"\n</{tag}{block}>",
    )


def _pythonic(name: str, openers: tuple[Tag, ...], closer: Pattern, hints: tuple[str, ...] = ()) -> CallSyntax:
    arguments = KeyedArguments((KEY, "="), separator=", ")
    return CallSyntax(name, openers, (NAME, "("), arguments, tail=")", between=", ", closer=("]", closer), hints=hints)


def _kimi_3_key(*types: str) -> Pattern:
    return ('<|open|>argument key="', KEY, '" type="', either(*types), '"<|sep|>')


HERMES = CallSyntax(
    "hermes",
    openers=(Tag("<tool_call>", "\n"),),
    head=("{", _named()),
    tail="}",
    between="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
    hints=("<tool_call>",),
)

CALL_SYNTAXES = (
    HERMES,
    _xml("qwen_xml", "tool_call", "\n", Tag("<function=")),  # Qwen3-Coder often forgets the outer tag
    _xml("seed_xml", "seed:tool_call", ""),
    CallSyntax(
        "glm",
        openers=(Tag("<tool_call>"),),
        head=(NAME, "\n"),
        arguments=KeyedArguments(("<arg_key>", KEY, "</arg_key>\n<arg_value>"), "</arg_value>", separator="\n"),
        tail="\n</tool_call>",
        between="\n<tool_call>",
    ),
    CallSyntax(
        "mistral_list",
        openers=(Tag("[TOOL_CALLS]", either(" [", "[")),),
        head=("{", _named()),
        tail=(either("", (", ", '"id"', ": ", '"', Slot.WORD, '"')), "}"),
        between=", ",
        closer="]",
        ids=IdStyle.NINE_CHARACTERS,
        hints=("[TOOL_CALLS]",),
    ),
    CallSyntax(
        "mistral",
        openers=(Tag("[TOOL_CALLS]"),),
        head=(NAME, either("", ("[CALL_ID]", Slot.WORD)), "[ARGS]"),
        between="[TOOL_CALLS]",
        ids=IdStyle.NINE_CHARACTERS,
    ),
    CallSyntax(
        "gemma_4",
        openers=(Tag("<|tool_call>"),),
        head=("call:", NAME),
        arguments=MarkedArguments('<|"|>'),
        tail="<tool_call|>",
        between="<|tool_call>",
    ),
    CallSyntax(
        "harmony",
        openers=(
            Tag(" to=functions.", anywhere=False),
            Tag("<|channel|>", (either("commentary", "analysis"), " to=functions."), anywhere=False),
        ),
        head=(
            NAME,
            either("<|channel|>commentary", "<|channel|>analysis", ""),
            either(" json", " <|constrain|>json", "<|constrain|>json", ""),
            "<|message|>",
        ),
    ),
    _deepseek("deepseek_3", ("function<｜tool▁sep｜>", NAME, "\n```json\n"), tail="\n```"),
    _deepseek("deepseek_3_1", (NAME, "<｜tool▁sep｜>")),
    _dsml("deepseek_3_2", "function_calls"),
    _dsml("deepseek_4", "tool_calls"),
    _dsml("deepseek_4_1", "calls", prefix=" "),
    CallSyntax(
        "kimi_2",
        openers=(Tag("<|tool_calls_section_begin|>"),),
        head=(
            "<|tool_call_begin|>",
            either("functions.", tolerated=("",)),
            (NAME, ":", Slot.NUMBER),
            "<|tool_call_argument_begin|>",
        ),
        tail="<|tool_call_end|>",
        between="",
        closer="<|tool_calls_section_end|>",
        ids=IdStyle.NAME_AND_COUNT,
        hints=("<|tool_calls_section_begin|>",),
    ),
    CallSyntax(
        "kimi_3",
        openers=(Tag("<|open|>tools<|sep|>"),),
        head=('<|open|>call tool="', NAME, '" index="', Slot.NUMBER, '"<|sep|>'),
        arguments=KeyedArguments(
            key=_kimi_3_key("string"),
            closer="<|close|>argument<|sep|>",
            json_key=_kimi_3_key("object", "array", "number", "integer", "boolean", "null"),
        ),
        tail="<|close|>call<|sep|>",
        between="",
        closer="<|close|>tools<|sep|>",
    ),
    CallSyntax(
        "minimax",
        openers=(Tag("<minimax:tool_call>", "\n"),),
        head=('<invoke name="', NAME, '">\n'),
        arguments=KeyedArguments(('<parameter name="', KEY, '">'), "</parameter>", separator="\n"),
        tail="\n</invoke>",
        between="\n",
        closer="\n</minimax:tool_call>",
    ),
    _json_list("apriel", "<tool_calls>", "</tool_calls>"),
    _json_list("nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list("granite_3", "<|tool_call|>", hints=("<|tool_call|>",)),
    CallSyntax(
        "apertus",
        openers=(Tag("<|tools_prefix|>", "["),),
        head=("{", '"', NAME, '"', ": "),
        tail="}",
        between=", ",
        closer="]<|tools_suffix|>",
    ),
    CallSyntax(
        "command_r",
        openers=(Tag("<|START_ACTION|>", "[\n    "),),
        head=("{", '"tool_call_id": "', Slot.NUMBER, '", ', _named('"parameters"', '"tool_name"')),
        tail="}",
        between=",\n    ",
        closer=("\n]", "<|END_ACTION|>"),
    ),
    CallSyntax(
        "solar",
        openers=(Tag("<|tool_calls|>"),),
        head=("<|tool_call:begin|>", Slot.WORD, "<|tool_call:name|>", NAME, "<|tool_call:args|>"),
        tail="<|tool_call:end|>",
        between="",
    ),
    CallSyntax("gigachat", (Tag("<|function_call|>"),), head=("{", _named()), tail="}"),
    CallSyntax("functionary", (Tag("<function="),), head=(NAME, ">"), tail="</function>", between="<function="),
    _pythonic("lfm", (Tag("<|tool_call_start|>", "["),), "<|tool_call_end|>", hints=_LFM_HINTS),
    _pythonic("llama_4", (Tag("[", anywhere=False), Tag("<|python_start|>", "[")), either("", "<|python_end|>")),
    CallSyntax(
        "llama_3",
        openers=(Tag("{", anywhere=False), Tag("<|python_tag|>", "{")),
        head=(
            tolerating(('"type"', ": ", '"function"', ", ")),
            _named(either('"parameters"', tolerated=('"arguments"',))),
        ),
        tail="}",
    ),
)
"""A model gets the first that can read what its template writes."""
