"""Log-probabilities in the forms of OpenAI's chats and completions, and of vLLM's `prompt_logprobs`."""

from launcher.router.api.json_text import JsonArray
from launcher.router.api.protocol import Json
from launcher.text.codec import Codec
from shard_proto.v1.inference_pb2 import TokenLogprobs

_LEAST_LOGPROB = -9999.0  # JSON has no -inf
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8


class LogprobWriter:
    def __init__(self, codec: Codec, *, names_tokens_by_id: bool = False) -> None:
        self.codec = codec
        self._names_tokens_by_id = names_tokens_by_id

    def name(self, token: int, prefix: str = "") -> str:
        """A token that holds a part of a character is written as escaped bytes, after the prefix."""
        if self._names_tokens_by_id:
            return f"token_id:{token}"
        token_bytes = self.codec.token_bytes(token)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return prefix + token_bytes.decode("ascii", "backslashreplace")

    def for_chat(self, token: int, logprobs: TokenLogprobs, alternatives: int) -> Json:
        top = [self._chat_entry(*each) for each in likeliest(logprobs, alternatives)]
        return {**self._chat_entry(token, logprob_of(logprobs)), "top_logprobs": top}

    def for_prompt(self, token: int, logprobs: TokenLogprobs | None, alternatives: int) -> Json | None:
        """The rank of a token that is not among the likeliest is not known."""
        if logprobs is None:
            return None
        ranks = {each: rank for rank, each in enumerate(logprobs.top_token_ids, 1)}
        return {
            str(each): {"logprob": logprob, "rank": ranks.get(each), "decoded_token": self.codec.token_text(each)}
            for each, logprob in [(token, logprob_of(logprobs)), *likeliest(logprobs, alternatives)]
        }

    def _chat_entry(self, token: int, logprob: float) -> Json:
        return {"token": self.name(token), "logprob": logprob, "bytes": list(self.codec.token_bytes(token))}


class CompletionLogprobs:
    """The columns of a completion's log-probabilities."""

    def __init__(self, writer: LogprobWriter, alternatives: int, echo: str, *, shows_special: bool) -> None:
        self._writer = writer
        self._alternatives = alternatives
        self._echo = echo
        self._shows_special = shows_special
        self._offset = 0  # in the choice's text
        self._columns = _new_columns()

    @property
    def size(self) -> int:
        return sum(column.size for column in self._columns.values())

    def add_prompt_token(self, token: int, logprobs: TokenLogprobs | None) -> None:
        is_in_text = self._echo.startswith(self._writer.codec.token_text(token), self._offset)
        self._add(token, logprobs, shows_special=is_in_text)

    def add_generated(self, token: int, logprobs: TokenLogprobs | None) -> None:
        if self._echo:
            self._offset = len(self._echo)
            self._echo = ""
        self._add(token, logprobs, shows_special=self._shows_special)

    def take(self) -> dict[str, JsonArray]:
        columns = self._columns
        self._columns = _new_columns()
        return columns

    def _add(self, token: int, logprobs: TokenLogprobs | None, *, shows_special: bool) -> None:
        codec = self._writer.codec
        columns = self._columns
        columns["tokens"].append(self._name(token))
        token_bytes = codec.token_bytes(token)
        continues_a_character = token_bytes != token_bytes.lstrip(_CONTINUATION_BYTES)
        columns["text_offset"].append(max(0, self._offset - continues_a_character))
        if shows_special or token not in codec.special_ids:
            self._offset += len(token_bytes.translate(None, _CONTINUATION_BYTES))
        if logprobs is None:
            columns["token_logprobs"].append(None)
            columns["top_logprobs"].append(None)
            return
        columns["token_logprobs"].append(logprob_of(logprobs))
        top: dict[str, float] = {}
        for each, logprob in [*likeliest(logprobs, self._alternatives), (token, logprob_of(logprobs))]:
            top.setdefault(self._name(each), logprob)  # of two tokens that are spelt alike, the likelier stays
        columns["top_logprobs"].append(top)

    def _name(self, token: int) -> str:
        return self._writer.name(token, prefix="bytes:")


def _new_columns() -> dict[str, JsonArray]:
    return {name: JsonArray() for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}


def logprob_of(logprobs: TokenLogprobs) -> float:
    return max(logprobs.logprob, _LEAST_LOGPROB)


def likeliest(logprobs: TokenLogprobs, count: int) -> list[tuple[int, float]]:
    pairs = zip(logprobs.top_token_ids[:count], logprobs.top_logprobs, strict=False)
    return [(token, max(logprob, _LEAST_LOGPROB)) for token, logprob in pairs]
