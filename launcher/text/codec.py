"""A model's tokenizer and chat template."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from launcher.text.template import ChatError, ChatMessage, ChatTemplate
from launcher.text.tool_prompt import as_plain_turns
from launcher.text.tools import Tools, dialect_of
from shard_proto.v1.control_pb2 import ModelPlan

LocatedToken = tuple[int, int, int]
"""A token's id, and the indexes of the characters at which it starts and stops."""

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_PLAIN_WORD = "a"
_CACHED_TOKEN_TEXTS = 1 << 16


class Codec:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None = None, no_chat_reason: str = "") -> None:
        """Without a template, a chat is refused with `no_chat_reason`."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.template = template
        self._no_chat_reason = no_chat_reason
        self.dialect = dialect_of(template.source if template else "")
        added = tokenizer.get_added_tokens_decoder()
        self.added_tokens = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        self.token_text = lru_cache(_CACHED_TOKEN_TEXTS)(self._token_text)
        self._plain_word = self.encode(_PLAIN_WORD, add_special_tokens=False)

    @classmethod
    def from_plan(cls, model: ModelPlan) -> "Codec":
        template = ChatTemplate(model.chat_template, dict(model.special_tokens)) if model.chat_template else None
        return cls(Tokenizer.from_file(model.tokenizer_file), template, model.no_chat_reason)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form lets go of the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def locate_tokens(self, text: str) -> list[LocatedToken]:
        (encoding,) = self._tokenizer.encode_batch([text])
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [(token, start, stop) for token, (start, stop) in pairs]

    def render(self, messages: Sequence[ChatMessage], tools: Tools | None = None, image_placeholder: str = "") -> str:
        """A template writes its own BOS, so encode this without special tokens."""
        if self.template is None:
            raise ChatError(self._no_chat_reason)
        template_tools = None
        if not self.dialect.in_template:
            messages = as_plain_turns(messages, tools, self.dialect)
        elif tools and tools.choice != "none":
            template_tools = [{"type": "function", "function": function} for function in tools.functions]
        return self.template.render(messages, template_tools, image_placeholder)

    def encode_chat(self, messages: Sequence[ChatMessage], tools: Tools | None = None) -> list[int]:
        return self.encode(self.render(messages, tools), add_special_tokens=False)

    @property
    def opening_tokens(self) -> list[int]:
        """What the tokenizer itself puts before a text, such as a BOS."""
        tokens = self.encode(_PLAIN_WORD)
        word_start = tokens.index(self._plain_word[0])
        return tokens[:word_start]

    @property
    def mid_text_context(self) -> list[int]:
        """Tokens after which a decoder keeps a leading space, as it would not at the start of a text."""
        return list(self._plain_word)

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not with_special))

    def _token_text(self, token: int) -> str:
        """One token as it reads in the middle of a text, even a special one."""
        word = self.decode(self._plain_word)
        word_and_token = self.decode([*self._plain_word, token], with_special=True)
        return word_and_token[len(word) :]

    def has_text(self, token: int) -> bool:
        """False for a special token, and for a row of the embedding that is no token."""
        return token not in self.special_ids and self._tokenizer.id_to_token(token) is not None

    def is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))
