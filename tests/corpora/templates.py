"""The published chat templates in llama.cpp's tree, against transformers."""

import json
import re
from collections import Counter

import transformers

from launcher.text.syntax.frames import Start
from launcher.text.template import ChatError
from launcher.text.tools import Tools
from tests.support.agents.dialects import Speaker
from tests.support.checkpoints import byte_level_tokenizer

LEAST_SAME_PROMPTS = 52
LEAST_ROUND_TRIPS = 38

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
    },
    "required": ["city", "days"],
}
FUNCTION = {"name": "get_weather", "description": "Forecasts.", "parameters": PARAMETERS}
ARGUMENTS = {"city": "São Paulo", "days": 3}
QUESTION = {"role": "user", "content": "Will it rain?"}
CHAT = [QUESTION, {"role": "assistant", "content": "Where?"}, {"role": "user", "content": "Here."}]
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "get_weather", "content": "Rain."}
# A guess at what each model's tokenizer has as tokens. The calls are tried without them too.
MARKER = re.compile(
    r"""<\|"\|>|<[|｜](?!DSML)[^<>\s'"]+>|<\w+\|>|</?(?:\w+:)?(?:tool_call|think|arg_\w+)>|\[/?[A-Z_]{4,}\]"""
)


def calling(arguments=ARGUMENTS, content=""):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def check(sources):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer(), **SPECIAL_TOKENS)
    counts = Counter()
    for name, source in sorted(sources.items()):

        def theirs(messages, tools=None, prompt=True, source=source):
            listed = [{"type": "function", "function": FUNCTION}] if tools else None
            try:
                return tokenizer.apply_chat_template(
                    messages, listed, chat_template=source, add_generation_prompt=prompt, tokenize=False
                )
            except Exception:
                return None

        results = _check_one(source, theirs)
        compared = [results[key] for key in ("chat", "tools") if results[key] is not None]
        counts.update([*results.items(), ("every prompt", all(compared) if compared else None)])
        print(f"{name:56}", *(f"{key}: {value}" for key, value in results.items() if value not in (True, None)))
    for key in ("chat", "tools", "every prompt", "call"):
        print(f"{key}: {counts[key, True]} of {counts[key, True] + counts[key, False]}, of {len(sources)} templates")
    return counts["every prompt", True] >= LEAST_SAME_PROMPTS and counts["call", True] >= LEAST_ROUND_TRIPS


def _check_one(source, theirs):
    """A result is None where transformers has nothing to compare with."""
    models = [Speaker(source, markers, SPECIAL_TOKENS) for markers in (sorted(set(MARKER.findall(source))), [])]
    tools = Tools([FUNCTION], "required")

    def ours(messages, tools=None):
        try:
            return models[0].codec.render(messages, tools)
        except ChatError:
            return ""

    results = {"syntax": models[0].dialect.syntax.name, "chat": None, "tools": None, "call": None}
    if prompt := theirs(CHAT):
        results["chat"] = ours(CHAT) == prompt
    lists_tools = "Forecasts." in (theirs([QUESTION], tools) or "")
    if lists_tools:
        results["tools"] = ours([QUESTION], tools) == theirs([QUESTION], tools)
    for message in (calling(), calling(content=None), calling(json.dumps(ARGUMENTS))):
        written = (theirs([QUESTION, message], tools, prompt=False) or "").rpartition(QUESTION["content"])[2]
        if "Paulo" in written:
            results["call"] = all(_goes_round(model, tools, written) for model in models)
            if lists_tools and (loop := theirs([QUESTION, message, RESULT], tools)):
                results["tools"] &= ours([QUESTION, calling(), RESULT], tools) == loop
            break
    return results


def _goes_round(model, tools, written):
    """Whether the grammar of a forced call takes what the template writes, and the parser gives the call back."""
    constraint = model.constraint(tools, Start.PAST_REASONING)
    start = written.find(model.dialect.syntax.openers[0].trigger)
    ends = range(len(written), written.index("Paulo"), -1)  # the end of the turn is the model's end token
    answer = next((written[start:end] for end in ends if model.accepts(constraint, written[start:end])), "")
    is_all_of_it = not re.search(r"[}\]]|call>", written[start + len(answer) :].replace("[e~[", ""))
    parsed = model.parse(answer, constraint.functions, Start.PAST_REASONING)
    return is_all_of_it and parsed == ("", "", [("get_weather", ARGUMENTS)])
