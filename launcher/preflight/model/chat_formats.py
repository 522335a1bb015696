"""The chat formats that a family keeps in its own Python code, which is never run here."""

import json
from collections.abc import Callable, Mapping
from string import Template
from typing import Any, NamedTuple


class ChatFormat(NamedTuple):
    template: str = ""  # serves if the checkpoint has none
    stops: tuple[str, ...] = ()  # strings that end an answer under that template
    end_tokens: tuple[str, ...] = ()  # tokens that end an answer under any template
    overrides: bool = False  # the checkpoint's template is that of the text model inside, and does not fit


class _Turns(NamedTuple):
    """How a format marks each message."""

    opening: str  # %s stands for the role
    end: str  # one token
    separator: str = ""
    system_message: str = ""  # for a chat that brings none


_TURNS_TEMPLATE = Template(
    "{{ $system_turn if messages[0].role != 'system' }}"
    "{% for m in messages %}"
    "{{ $opening % m.role }}"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ $image_marker if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}"
    "{{ $closing }}"
    "{% endfor %}"
    "{{ $opening % 'assistant' }}"
)
_FORMATS = {
    "codeshell": ChatFormat(
        template=(
            "{% for m in messages %}{{ '## assistant: ' if m.role == 'assistant' else '## human:' }}"
            "{{ m.content }}|<end>|{% endfor %}{% if add_generation_prompt %}## assistant:{% endif %}"
        ),
        stops=("|<end>|", "|end|", "## human"),
    ),
    "internlm2": ChatFormat(end_tokens=("<|im_end|>",)),
    "internvl": ChatFormat(end_tokens=("<|im_end|>",)),
    "idefics3": ChatFormat(end_tokens=("<end_of_utterance>",)),
    "smolvlm": ChatFormat(end_tokens=("<end_of_utterance>",)),
}
# The system messages that InternVL 2 and 2.5 were trained with.
_INTERNVL_2_SYSTEM = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
_INTERNVL_2_5_SYSTEM = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)
# By the `template` in config.json.
_INTERNVL_TURNS = {
    "internlm2-chat": _Turns("<|im_start|>%s\n", "<|im_end|>", system_message=_INTERNVL_2_SYSTEM),
    "Hermes-2": _Turns("<|im_start|>%s\n", "<|im_end|>", system_message=_INTERNVL_2_SYSTEM),
    "internvl2_5": _Turns("<|im_start|>%s\n", "<|im_end|>", separator="\n", system_message=_INTERNVL_2_5_SYSTEM),
    "phi3-chat": _Turns("<|%s|>\n", "<|end|>", system_message=_INTERNVL_2_SYSTEM),
}
_XCOMPOSER_TURNS = _Turns("[UNUSED_TOKEN_146]%s\n", "[UNUSED_TOKEN_145]", separator="\n")
# Some of its tokenizers have given those two tokens their usual names.
_XCOMPOSER_RENAMED_TURNS = _Turns("<|im_start|>%s\n", "<|im_end|>", separator="\n")


def built_in_format(family: str, config: Mapping[str, Any], is_token: Callable[[str], bool]) -> ChatFormat:
    template_name = str(config.get("template"))
    if family == "internvl_chat" and template_name in _INTERNVL_TURNS:
        return _format_with_images(_INTERNVL_TURNS[template_name], image_marker="<IMG_CONTEXT>\n")
    if family == "xcomposer":
        turns = _XCOMPOSER_RENAMED_TURNS if is_token("<|im_start|>") else _XCOMPOSER_TURNS
        return _format_with_images(turns, image_marker="<ImageHere>")
    return _FORMATS.get(family, ChatFormat())


def _format_with_images(turns: _Turns, image_marker: str) -> ChatFormat:
    closing = turns.end + turns.separator
    system_turn = ""
    if turns.system_message:
        system_turn = turns.opening % "system" + turns.system_message + closing
    # A string in JSON is also a string in Jinja.
    template = _TURNS_TEMPLATE.substitute(
        system_turn=json.dumps(system_turn),
        opening=json.dumps(turns.opening),
        closing=json.dumps(closing),
        image_marker=json.dumps(image_marker),
    )
    return ChatFormat(template, end_tokens=(turns.end,), overrides=True)
