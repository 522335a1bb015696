"""Turns tokens into text as they come. The pieces, joined, are exactly the text of all the tokens."""

from collections.abc import Collection, Sequence

from launcher.text.codec import Codec


class Detokenizer:
    """The tokenizers library's DecodeStream cannot be flushed, so a text's unfinished end would be lost."""

    def __init__(self, codec: Codec, *, continues_text: bool, shown: Collection[int] = ()) -> None:
        """Special tokens have no text, except those `shown`."""
        self._codec, self._shown = codec, shown
        self._context = codec.mid_text if continues_text else []
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        if token in self._shown:
            text, self._context, self._pending = self.flush() + self._codec.spell(token), self._codec.mid_text, []
            return text
        if not self._codec.has_text(token):
            return ""
        self._pending.append(token)
        # A run of byte tokens is decoded as a whole: one more byte can still make all of it invalid.
        if self._codec.is_byte(token):
            return ""
        text = self._pending_text()
        if text.endswith("\ufffd"):  # perhaps half a character
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        return self._codec.decode(self._context + self._pending)[len(self._codec.decode(self._context)) :]


class StopFilter:
    """Cuts text at the first stop string, holding back whatever may turn out to be the start of one."""

    def __init__(self, stops: Sequence[str], *, cuts: bool = True) -> None:
        """If it `cuts` nothing, it holds nothing back either, and only notices."""
        self._stops, self._cuts = stops, cuts
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        released = self._release(self._held + text)
        return released if self._cuts else text

    def flush(self) -> str:
        return self._held * self._cuts

    def _release(self, text: str) -> str:
        if hits := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(hits)[1]]  # the one that was complete first, however the text was divided
        first = max(0, len(text) - max(map(len, self._stops)) + 1)
        open_ends = (at for at in range(first, len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(open_ends, len(text))
        self._held = text[cut:]
        return text[:cut]
