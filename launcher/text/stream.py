"""Turns tokens into text as they come. The parts, joined, are exactly the text of all the tokens."""

from collections.abc import Collection, Sequence

from launcher.text.codec import Codec

REPLACEMENT_CHARACTER = "\ufffd"  # what a decoder gives for bytes that are not, or not yet, a whole character
_MOST_PENDING_TOKENS = 16
_LONGEST_CHARACTER = 4  # in bytes, and so at most in tokens


class Detokenizer:
    """The tokenizers library's DecodeStream cannot be flushed, so a text's unfinished end would be lost with it."""

    def __init__(self, codec: Codec, *, continues_text: bool, shown: Collection[int] = ()) -> None:
        """If it `continues_text`, the first token keeps a leading space. Only the special tokens `shown` have text."""
        self._codec = codec
        self._shown = shown
        # The latest tokens whose text has been given out. How a token decodes depends on what stands before it.
        self._context = codec.mid_text_context if continues_text else []
        # The tokens after those, whose text is not certain yet.
        self._pending: list[int] = []
        self._given = 0  # characters of their text that have been given out nevertheless

    def push(self, token: int) -> str:
        """Returns the text that has become certain."""
        if token in self._shown:
            text = self.flush() + self._codec.token_text(token)
            self._go_on_after(self._codec.mid_text_context)
            return text
        if not self._codec.has_text(token):
            return ""
        self._pending.append(token)
        # A run of byte tokens is decoded as a whole: one more byte can still make all of it invalid.
        if self._codec.is_byte(token):
            return ""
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
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        known = self._codec.decode(self._context)
        whole = self._codec.decode(self._context + self._pending)
        return whole[len(known) + self._given :]


class StopFilter:
    """Cuts text at the first stop string, holding back whatever may turn out to be the start of one."""

    def __init__(self, stops: Sequence[str], *, cuts: bool = True) -> None:
        """With `cuts` false, all text passes through at once, and a stop string only sets `stopped`."""
        self._stops = stops
        self._cuts = cuts
        self._held = ""  # the longest end of the text so far with which a stop string starts
        self.stopped = False

    def push(self, text: str) -> str:
        """Returns the text that is certain to stand before any stop string. Do not call it once it has stopped."""
        if not self._stops:
            return text
        unchecked = self._held + text
        cut = self._first_stop(unchecked)
        if cut is None:
            cut = self._first_possible_stop(unchecked)
            self._held = unchecked[cut:]
        else:
            self.stopped = True
            self._held = ""
        return unchecked[:cut] if self._cuts else text

    def flush(self) -> str:
        """What was held back, when no more text will come."""
        return self._held if self._cuts else ""

    def _first_stop(self, text: str) -> int | None:
        """Where the stop string starts that is complete first. That is the same however the text was divided."""
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        if not matches:
            return None
        _, start = min(matches)
        return start

    def _first_possible_stop(self, text: str) -> int:
        """Where a stop string may start that more text would complete, or else the text's end."""
        longest = max(map(len, self._stops))
        earliest = max(0, len(text) - longest + 1)
        for start in range(earliest, len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
