"""A model's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from launcher.text.template import ChatError, ChatTemplate
from launcher.text.tools import Tools, dialect_of, spelt_out
from shard_proto.v1.control_pb2 import ModelPlan

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Codec:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None = None, no_chat_reason: str = "") -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer, self.template, self._no_chat_reason = tokenizer, template, no_chat_reason
        added = tokenizer.get_added_tokens_decoder()
        self.added = {each.content: token for token, each in added.items()}
        self.special = {token for token, each in added.items() if each.special}
        self.dialect = dialect_of(template.source if template else "")
        self.spell = lru_cache(1 << 16)(self._spell)
        self._plain_word = self.encode("a", add_special_tokens=False)

    @classmethod
    def from_plan(cls, model: ModelPlan) -> "Codec":
        template = ChatTemplate(model.chat_template, dict(model.special_tokens)) if model.chat_template else None
        return cls(Tokenizer.from_file(model.tokenizer_file), template, model.no_chat_reason)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form releases the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def locate(self, text: str) -> list[tuple[int, int, int]]:
        """Each token, with the characters at which it starts and stops."""
        (encoded,) = self._tokenizer.encode_batch([text])
        return [(token, *span) for token, span in zip(encoded.ids, encoded.offsets, strict=True)]

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Tools | None = None, image: str = "") -> str:
        """A template writes its own BOS, so encode this without special tokens."""
        if self.template is None:
            raise ChatError(self._no_chat_reason)
        if not self.dialect.in_template:
            return self.template.render(spelt_out(messages, tools, self.dialect), image=image)
        offered = tools.functions if tools and tools.choice != "none" else ()
        return self.template.render(
            messages, [{"type": "function", "function": each} for each in offered] or None, image
        )

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], tools: Tools | None = None) -> list[int]:
        return self.encode(self.render(messages, tools), add_special_tokens=False)

    @property
    def opening(self) -> list[int]:
        """What the tokenizer itself puts before a text."""
        tokens = self.encode("a")
        return tokens[: tokens.index(self._plain_word[0])]

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not with_special))

    def _spell(self, token: int) -> str:
        """One token as it reads in the middle of a text, even a special one."""
        text = self._tokenizer.decode([*self._plain_word, token], skip_special_tokens=False)
        return str(text[len(self.decode(self._plain_word)) :])

    @property
    def mid_text(self) -> list[int]:
        """Tokens behind which a decoder keeps a leading space, as it would not at the start of a text."""
        return list(self._plain_word)

    def has_text(self, token: int) -> bool:
        return token not in self.special and self._tokenizer.id_to_token(token) is not None

    def is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))
