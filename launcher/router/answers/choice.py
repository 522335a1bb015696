"""Turns one choice's tokens into its events. It has no clock and no chance in it, and constant work for each token."""

from collections.abc import Sequence

from launcher.router.answers.events import Delta, Finish
from launcher.router.requests.prepared import PreparedCall
from launcher.text.calls import CallDelta, CallParser
from launcher.text.codec import Codec
from launcher.text.stream import Detokenizer, StopFilter
from shard_proto.v1.engine_pb2 import Token


class ChoiceDecoder:
    def __init__(self, call: PreparedCall, index: int, codec: Codec) -> None:
        rules = call.text_rules
        self._index = index
        self._tokens_until_stops_count = call.sampling.min_tokens
        self._has_logprobs = call.sampling.HasField("logprobs")
        self._call_parser: CallParser | None = None
        call_markers: set[int] = set()
        if rules.tool_names:
            self._call_parser = CallParser(codec.dialect, rules.tool_names, id_seed=f"{call.id} {index}")
            # The parser must see them, even if they are special tokens.
            call_markers = {codec.added_tokens[text] for text in codec.dialect.markers if text in codec.added_tokens}
        self._detokenizer = Detokenizer(codec, continues_text=rules.continues_text, shown=call_markers)
        self._stop_filter = StopFilter(rules.stops, cuts=not rules.keeps_stop)

    def push(self, token: Token) -> Delta:
        """It must be given each token once, in order, and none after the one that finishes the choice."""
        token_id = token.id
        finish = _FINISHES[token.finish_reason]
        text = "" if finish is Finish.END_TOKEN else self._detokenizer.push(token_id)
        if finish:
            text += self._detokenizer.flush()

        self._tokens_until_stops_count -= 1
        if self._tokens_until_stops_count <= 0:
            text = self._stop_filter.push(text)
        if self._stop_filter.stopped:
            finish = Finish.STOP_STRING
        elif finish:
            text += self._stop_filter.flush()

        calls: Sequence[CallDelta] = ()
        if self._call_parser:
            text, calls = self._call_parser.push(text, last=finish is not None)
            if finish is Finish.END_TOKEN and self._call_parser.call_count:
                finish = Finish.TOOL_CALLS
        logprobs = token.logprobs if self._has_logprobs and token.HasField("logprobs") else None
        return Delta(self._index, token_id, text, calls, logprobs, finish)


_FINISHES = {"": None, "stop": Finish.END_TOKEN, "length": Finish.LENGTH}  # by a shard's word for it
