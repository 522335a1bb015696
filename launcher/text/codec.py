"""A model's tokenizer and chat template."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from launcher.text.dialect import Dialect
from launcher.text.inputs import InputEncoder, InputRules
from launcher.text.template import USUAL_OPTIONS, ChatError, ChatMessage, ChatTemplate, PromptOptions
from launcher.text.tools import Tools
from shard_proto.v1.control_pb2 import ModelPlan

LocatedToken = tuple[int, int, int]
"""A token's id, and the indexes of the characters at which it starts and stops."""

REPLACEMENT_CHARACTER = "\ufffd"  # what a decoder gives for bytes that are not, or not yet, a whole character

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PLAIN_WORD = "a"
_CACHED_TOKEN_TEXTS = 1 << 16
# A byte-level vocabulary spells a visible byte as itself, and the others, in order, with the characters from U+0100.
_VISIBLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
BYTE_OF_CHARACTER = {
    **{chr(byte): byte for byte in _VISIBLE_BYTES},
    **{chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - _VISIBLE_BYTES))},
}


class Codec:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None = None,
        no_chat_reason: str = "",
        tool_template: ChatTemplate | None = None,
    ) -> None:
        """Without a template, a chat is refused with `no_chat_reason`."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.inputs: InputEncoder | None = None  # of a model that embeds or reranks
        self._tokenizer = tokenizer
        self._no_chat_reason = no_chat_reason
        added = tokenizer.get_added_tokens_decoder()
        added_tokens = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        self._dialect = Dialect(template, tool_template, added_tokens, self.special_ids) if template else None
        self.token_text = lru_cache(_CACHED_TOKEN_TEXTS)(self._token_text)
        self._plain_word = self.encode(_PLAIN_WORD, add_special_tokens=False)

    @classmethod
    def from_plan(cls, model: ModelPlan) -> "Codec":
        def compiled(source: str) -> ChatTemplate | None:
            return ChatTemplate(source, dict(model.special_tokens)) if source else None

        tokenizer = Tokenizer.from_file(model.tokenizer_file)
        codec = cls(tokenizer, compiled(model.chat_template), model.no_chat_reason, compiled(model.tool_template))
        if model.HasField("pooling"):
            rules = InputRules.from_json(model.pooling.inputs_json)
            codec.inputs = InputEncoder(tokenizer, rules, dict(model.special_tokens))
        return codec

    @property
    def dialect(self) -> Dialect:
        if self._dialect is None:
            raise ChatError(self._no_chat_reason)
        return self._dialect

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form lets go of the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def locate_tokens(self, text: str, *, add_special_tokens: bool = True) -> list[LocatedToken]:
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [(token, start, stop) for token, (start, stop) in pairs]

    def render(
        self,
        messages: Sequence[ChatMessage],
        tools: Tools | None = None,
        image_placeholder: str = "",
        options: PromptOptions = USUAL_OPTIONS,
    ) -> str:
        """A template writes its own BOS, so encode this without special tokens."""
        return self.dialect.render(messages, tools, image_placeholder, options)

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

    def token_name(self, token: int) -> str:
        """As the vocabulary spells it."""
        return str(self._tokenizer.id_to_token(token) or "")

    def byte_of(self, token: int) -> bytes:
        """The byte that a token such as <0x0A> stands for. For any other token it is empty."""
        match = _BYTE_TOKEN.fullmatch(self.token_name(token))
        return bytes.fromhex(match[1]) if match else b""

    def token_bytes(self, token: int) -> bytes:
        """Unlike its text, these are exact for a token that holds only a part of a character."""
        text = self.token_text(token)
        if REPLACEMENT_CHARACTER not in text:
            return text.encode()
        name = self.token_name(token)
        if not self.byte_of(token) and all(character in BYTE_OF_CHARACTER for character in name):
            return bytes(BYTE_OF_CHARACTER[character] for character in name)
        return self.byte_of(token) or text.encode()
