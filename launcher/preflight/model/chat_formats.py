"""The chat formats that a family keeps in its own Python code, which is never run here."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class ChatFormat(NamedTuple):
    template: str = ""
    stops: tuple[str, ...] = ()
    end_tokens: tuple[str, ...] = ()
    overrides: bool = False  # the tokenizer's template is that of the text model inside, and does not fit


_PLAIN = {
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
_SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
_SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)
# By the `template` in config.json: the start of a turn, its end, what follows that, and the system message.
_INTERNVL = {
    "internlm2-chat": ("<|im_start|>%s\n", "<|im_end|>", "", _SYSTEM_2),
    "Hermes-2": ("<|im_start|>%s\n", "<|im_end|>", "", _SYSTEM_2),
    "internvl2_5": ("<|im_start|>%s\n", "<|im_end|>", "\n", _SYSTEM_2_5),
    "phi3-chat": ("<|%s|>\n", "<|end|>", "", _SYSTEM_2),
}


def built_in_format(family: str, config: Mapping[str, Any], is_token: Callable[[str], bool]) -> ChatFormat:
    if family == "internvl_chat" and str(config.get("template")) in _INTERNVL:
        return _turns(*_INTERNVL[config["template"]], image="<IMG_CONTEXT>\n")
    if family == "xcomposer":  # a tokenizer may have renamed these two tokens
        renamed = is_token("<|im_start|>")
        start, end = ("<|im_start|>", "<|im_end|>") if renamed else ("[UNUSED_TOKEN_146]", "[UNUSED_TOKEN_145]")
        return _turns(f"{start}%s\n", end, "\n", "", image="<ImageHere>")
    return _PLAIN.get(family, ChatFormat())


def _turns(start: str, end: str, gap: str, system: str, *, image: str) -> ChatFormat:
    opening, closing, picture = (json.dumps(text) for text in (start, end + gap, image))
    default = json.dumps((start % "system" + system + end + gap) * bool(system))
    template = (
        f"{{{{ {default} if messages[0].role != 'system' }}}}"
        f"{{% for m in messages %}}{{{{ {opening} % m.role }}}}"
        "{% if m.content is string %}{{ m.content }}{% else %}"
        f"{{% for part in m.content %}}{{{{ {picture} if part.type == 'image' else part.text }}}}{{% endfor %}}"
        f"{{% endif %}}{{{{ {closing} }}}}{{% endfor %}}{{{{ {opening} % 'assistant' }}}}"
    )
    return ChatFormat(template, end_tokens=(end,), overrides=True)
