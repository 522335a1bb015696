"""Turns one choice's tokens into its events. It has no clock and no chance in it, and constant work for each token."""

from launcher.router.answers.events import Delta, Finish
from launcher.router.requests.prepared import PreparedCall
from launcher.text.codec import Codec
from launcher.text.parsing.answer import AnswerParser
from launcher.text.stream import Detokenizer, StopText, TokenAwareStopFilter
from shard_proto.v1.engine_pb2 import Token


class ChoiceDecoder:
    def __init__(self, call: PreparedCall, index: int, codec: Codec) -> None:
        rules = call.text_rules
        self._index = index
        self._codec = codec
        self._rules = rules
        self._tokens_until_stops_count = call.sampling.min_tokens
        self._has_logprobs = call.sampling.HasField("logprobs")
        self._detokenizer = Detokenizer(codec, continues_text=rules.continues_text)
        self._stop_filter = TokenAwareStopFilter(rules.stops, rules.stop_text) if rules.stops else None
        self._parser: AnswerParser | None = None
        self._marks: dict[int, str] = {}
        if rules.expectation:
            id_seed = f"{call.id} {index}"
            self._parser = codec.dialect.parser(rules.expectation, id_seed, shows_special=rules.shows_special_tokens)
            self._marks = codec.dialect.marks(rules.expectation).by_token

    def push(self, token: Token) -> Delta:
        """It must be given each token once, in order, and none after the one that finishes the choice."""
        token_id = token.id
        finish = _FINISHES[token.finish_reason]
        self._tokens_until_stops_count -= 1
        is_said = finish is not Finish.END_TOKEN or self._rules.stop_text is StopText.KEPT
        text = self._say(token_id) if is_said else ""
        if finish:
            text += self._filtered(self._detokenizer.flush())

        stop = self._stop_filter.stopped_at if self._stop_filter else None
        if stop:
            finish = Finish.STOP_STRING
        elif finish and self._stop_filter:
            text += self._stop_filter.flush()
        if stop in self._rules.turn_ends:
            stop = None  # the client did not ask for it

        logprobs = token.logprobs if self._has_logprobs and token.HasField("logprobs") else None
        parser = self._parser
        if parser is None:
            return Delta(self._index, token_id, text, (), logprobs, finish, stop=stop)
        reasoning, text, calls, is_reasoning = parser.push(text, last=finish is not None)
        if finish is Finish.END_TOKEN and parser.call_count:
            finish = Finish.TOOL_CALLS
        return Delta(self._index, token_id, text, calls, logprobs, finish, reasoning, is_reasoning, stop)

    def _say(self, token: int) -> str:
        """The marked text that has become certain with this token."""
        mark = self._marks.get(token)
        if mark is None and token not in self._codec.special_ids:
            return self._filtered(self._detokenizer.push(token))
        spelling = self._codec.token_text(token)
        if mark is None and not self._rules.shows_special_tokens:
            return self._filtered(spelling, stand_in="")
        return self._filtered(self._detokenizer.interrupt()) + self._filtered(spelling, mark or spelling)

    def _filtered(self, text: str, stand_in: str | None = None) -> str:
        if self._stop_filter and self._tokens_until_stops_count <= 0:
            return self._stop_filter.push(text, stand_in)
        return text if stand_in is None else stand_in


_FINISHES = {"": None, "stop": Finish.END_TOKEN, "length": Finish.LENGTH}  # by a shard's word for it
