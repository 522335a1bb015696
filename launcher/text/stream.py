"""Turns tokens into text as they come. The parts, joined, are exactly the text of all the tokens."""

import codecs
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto

from launcher.text.codec import REPLACEMENT_CHARACTER, Codec

_MOST_PENDING_TOKENS = 16
_LONGEST_CHARACTER = 4  # in bytes, and so at most in tokens


class Detokenizer:
    """The tokenizers library's DecodeStream cannot be flushed, so a text's unfinished end would be lost with it."""

    def __init__(self, codec: Codec, *, continues_text: bool) -> None:
        """If it `continues_text`, the first token keeps a leading space. Special tokens have no text here."""
        self._codec = codec
        # The latest tokens whose text has been given out. How a token decodes depends on what stands before it.
        self._context = codec.mid_text_context if continues_text else []
        # The tokens after those, whose text is not certain yet.
        self._pending: list[int] = []
        self._given = 0  # characters of their text that have been given out nevertheless
        # A tokenizer decodes a run of byte tokens as a whole, and one bad byte at its end would spoil all of it.
        self._byte_run: codecs.IncrementalDecoder | None = None

    def push(self, token: int) -> str:
        """Returns the text that has become certain."""
        if not self._codec.has_text(token):
            return ""
        if byte := self._codec.byte_of(token):
            return self._push_byte(token, byte)
        before = self.interrupt() if self._byte_run else ""
        return before + self._push_piece(token)

    def interrupt(self) -> str:
        """The rest of the text so far. More may follow, after something that is no part of it."""
        text = self.flush()
        self._byte_run = None
        self._go_on_after(self._codec.mid_text_context)
        return text

    def _push_byte(self, token: int, byte: bytes) -> str:
        before = ""
        if self._byte_run is None:
            is_first = not self._context and not self._pending
            before = self.interrupt()
            self._byte_run = codecs.getincrementaldecoder("utf-8")("replace")
            if is_first and byte == b" ":
                return self._codec.decode([token])  # which may drop it
        return before + self._byte_run.decode(byte)

    def _push_piece(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text.endswith(REPLACEMENT_CHARACTER):
            self._go_on_after(self._pending)
            return text
        if len(self._pending) < _MOST_PENDING_TOKENS:
            return ""
        # Text that never comes to a whole character would be decoded again and again. Only its last one can change.
        tail = self._pending[-_LONGEST_CHARACTER:]
        self._go_on_after([])
        self._pending = tail
        self._given = len(self._pending_text()) - 1
        return text[:-1]

    def _go_on_after(self, context: list[int]) -> None:
        self._context = context
        self._pending = []
        self._given = 0

    def flush(self) -> str:
        """The rest of the text, when no more tokens will come."""
        if self._byte_run:
            return self._byte_run.decode(b"", final=True)
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        known = self._codec.decode(self._context)
        whole = self._codec.decode(self._context + self._pending)
        return whole[len(known) + self._given :]


class StopText(Enum):
    """What becomes of the stop string that ends an answer."""

    LEFT_OUT = auto()
    KEPT = auto()
    KEPT_WITH_ITS_TOKEN = auto()


class StopFilter:
    """Ends text at the first stop string. To leave that out, it holds back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str], stop_text: StopText = StopText.LEFT_OUT) -> None:
        self._stops = stops
        self._stop_text = stop_text
        self._held = ""  # the longest end of the text so far with which a stop string starts
        self.stopped_at: str | None = None

    def push(self, text: str) -> str:
        """Returns the text that is certain to be part of the answer. Do not call it once it has stopped."""
        if not self._stops:
            return text
        seen = len(self._held)
        unchecked = self._held + text
        stop = self._first_stop(unchecked)
        if stop is None:
            end = len(unchecked)
            start = self._first_possible_stop(unchecked)
            self._held = unchecked[start:]
        else:
            end, start = stop
            self.stopped_at = unchecked[start:end]
            self._held = ""
        if self._stop_text is StopText.LEFT_OUT:
            return unchecked[:start]
        return unchecked[seen:end] if self._stop_text is StopText.KEPT else text

    def flush(self) -> str:
        """What was held back, when no more text will come."""
        return self._held if self._stop_text is StopText.LEFT_OUT else ""

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """The end and the start of the stop string that is complete first, however the text was divided."""
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)

    def _first_possible_stop(self, text: str) -> int:
        """Where a stop string may start that more text would complete, or else the text's end."""
        longest = max(map(len, self._stops))
        earliest = max(0, len(text) - longest + 1)
        for start in range(earliest, len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)


class TokenAwareStopFilter:
    """A `StopFilter` that also reads the tokens which come out as something else: as a mark, or as nothing."""

    def __init__(self, stops: Sequence[str], stop_text: StopText) -> None:
        self._filter = StopFilter(stops, stop_text)
        self._pieces: deque[tuple[str, str | None]] = deque()  # that have not been given out
        self._passed = 0  # characters of those that the filter has let through

    @property
    def stopped_at(self) -> str | None:
        return self._filter.stopped_at

    def push(self, text: str, stand_in: str | None = None) -> str:
        """With a `stand_in`, the text is that of one token, and the stand-in comes out in its place."""
        if self.stopped_at:
            return ""
        passed = self._filter.push(text)
        if stand_in is None and not self._pieces and len(passed) == len(text):
            return passed
        if text:
            self._pieces.append((text, stand_in))
        return self._release(len(passed), last=bool(self.stopped_at))

    def flush(self) -> str:
        return self._release(len(self._filter.flush()), last=True)

    def _release(self, count: int, *, last: bool) -> str:
        self._passed += count
        released = ""
        while self._passed:
            text, stand_in = self._pieces[0]
            if self._passed >= len(text):
                released += text if stand_in is None else stand_in
                self._passed -= len(text)
                self._pieces.popleft()
                continue
            if stand_in is None or (last and stand_in == text):  # no part of a marker is text
                released += text[: self._passed]
                self._pieces[0] = (text[self._passed :], None)
                self._passed = 0
            break
        return released
