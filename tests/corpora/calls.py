"""The calls in the package canitoolcall, which it has from templates, bug reports and other servers' tests."""

import json
import re
from collections import Counter
from pathlib import PurePath

from launcher.text.parsing.answer import AnswerParser, Expectation
from launcher.text.parsing.expressions import Expressions
from launcher.text.schemas.values import readings
from launcher.text.syntax.catalog import CALL_SYNTAXES
from launcher.text.syntax.frames import FRAMES, Start
from launcher.text.syntax.marks import Marks
from launcher.text.syntax.patterns import write

LEAST_SHARE = 195 / 200

# The package has no templates, so the model's name chooses here. The first that fits counts.
SYNTAX_AND_FRAME = {
    "DeepSeek-V4\\.1": ("deepseek_4_1", "think"),
    "DeepSeek-V4": ("deepseek_4", "think"),
    "DeepSeek-V3\\.2": ("deepseek_3_2", "think"),
    "DeepSeek-V3\\.1": ("deepseek_3_1", "think"),
    "DeepSeek": ("deepseek_3", "think"),
    "gemma-4": ("gemma_4", "gemma_4"),
    "GLM": ("glm", "think"),
    "gpt-oss": ("harmony", "harmony"),
    "Kimi-K3": ("kimi_3", "kimi_3"),
    "Kimi": ("kimi_2", "think"),
    "Llama-4": ("llama_4", None),
    "Llama": ("llama_3", None),
    "Mistral-7B|Nemo": ("mistral_list", None),
    "stral": ("mistral", "mistral"),
    r"Qwen3(\.|-Coder)": ("qwen_xml", "think"),
    "Qwen": ("hermes", "think"),
}


def check(files):
    families = {PurePath(name).parent.name: json.loads(text) for name, text in files.items() if name.endswith(".json")}
    counts = Counter()
    for name, text in sorted(files.items()):
        lines = text.split("\n") if name.endswith(".jsonl") else []
        for case in map(json.loads, filter(None, lines)):
            if (case.get("expected") or {}).get("tool_calls"):
                is_right = _is_parsed(case, families[case["family"]])
                counts[is_right] += 1
                if not is_right:
                    print("not parsed:", case["id"])
    print(f"calls: {counts[True]} of {counts.total()}, whole, in pieces of 3 characters, and a character at a time")
    return counts[True] >= LEAST_SHARE * counts.total()


def _is_parsed(case, family):
    model = case["models"][0]
    names = next(names for pattern, names in SYNTAX_AND_FRAME.items() if re.search(pattern, model))
    syntax = next(each for each in CALL_SYNTAXES if each.name == names[0])
    frame = next((each for each in FRAMES if each.name == names[1]), None)
    usual_prompts = [each["default_generation_prompt"] for each in family["reference_models"] if each["repo"] == model]
    prompt = case.get("generation_prompt") or "".join(usual_prompts)
    is_open = frame and prompt.rstrip().endswith(write(frame.opener.pattern).rstrip())
    functions = {
        tool["function"]["name"]: readings({**tool["function"].get("parameters", {}), "type": "object"})
        for tool in case["tools"]
    }
    expectation = Expectation(Start.IN_REASONING if is_open else Start.FREE, True, functions)
    # Without the tokenizers, a marker in an argument cannot be told from a real one. That is the harder case.
    expressions = Expressions(frame, syntax, Marks({}, ""))
    text = case["raw_output"]
    expected = [(call["name"], call["arguments"]) for call in case["expected"]["tool_calls"]]
    return all(
        _calls(AnswerParser(expressions, expectation, set(), ""), text, size) == expected for size in (len(text), 3, 1)
    )


def _calls(parser, text, size):
    found = []
    for start in range(0, len(text), size):
        for delta in parser.push(text[start : start + size], last=start + size >= len(text)).calls:
            if delta.name:
                found.append([delta.name, ""])
            found[delta.number][1] += delta.arguments
    whole = []
    for name, arguments in found:
        try:
            whole.append((name, json.loads(arguments)))
        except ValueError:  # the package leaves out a call that was cut short
            break
    return whole
