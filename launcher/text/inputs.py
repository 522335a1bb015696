"""Turns texts into the tokens of a model that embeds or reranks, as sentence-transformers does."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer, normalizers

from launcher.text.template import ChatTemplate, PromptOptions

_TEXTS_AT_ONCE = 64  # the library's record of a text takes far more memory than its ids
_SAMPLES = ("0", "a different sample")  # they differ in their first token and in their last
_PAIR_ROLES = ("query", "document")


@dataclass(frozen=True)
class InputRules:
    """What preflight has read from the checkpoint. It travels as `PoolingPlan.inputs_json`."""

    prompts: Mapping[str, str] = field(default_factory=dict)  # by name
    default_prompt: str = ""
    pools_prompt: bool = True
    lowers_case: bool = False
    has_token_types: bool = False
    keeps_end: bool = False  # of a text that is cut, unless the request says otherwise
    default_dimensions: int | None = None
    is_probability: bool = False  # whether a reranker's score has been through a sigmoid already

    # With a template, the prompt and the texts are messages, and the tokenizer adds no tokens of its own.
    template: str = ""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    takes_parts: bool = False  # whether a message's content is a list

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


class Cut(NamedTuple):
    most_tokens: int  # with the special ones
    keeps_end: bool

    def keep(self, tokens: list[int], count: int) -> list[int]:
        count = max(count, 0)
        return tokens[max(len(tokens) - count, 0) :] if self.keeps_end else tokens[:count]


class EncodedInput(NamedTuple):
    tokens: list[int]
    own_tokens: int  # so many of them are not of the frame around the texts
    second_segment: int = 0


class _Frame(NamedTuple):
    """The tokens that stand around any text, or any pair."""

    before: list[int]
    after: list[int]
    between: list[int] = []  # noqa: RUF012
    second_segment: int | None = None  # where it would begin if the first text had no tokens

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class InputTemplate:
    def __init__(self, rules: InputRules, special_tokens: Mapping[str, str]) -> None:
        self._template = ChatTemplate(rules.template, special_tokens)
        self._takes_parts = rules.takes_parts
        self._options = PromptOptions(
            rules.template_variables, bool(rules.template_variables.get("add_generation_prompt"))
        )

    def render(self, prompt: str, texts: Sequence[str]) -> str:
        """Takes one text, or a query and a document. Raises a ChatError if the template fails."""
        turns = [("system", prompt)] if prompt else []
        turns += zip(_PAIR_ROLES if len(texts) > 1 else ["user"], texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._takes_parts else text}
            for role, text in turns
        ]
        return self._template.render_as_given(messages, None, self._options)


class InputEncoder:
    """It frames and cuts lists of ids itself.

    The tokenizer would keep all that it cuts off, and for a pair every combination of those pieces.
    """

    def __init__(self, tokenizer: Tokenizer, rules: InputRules, special_tokens: Mapping[str, str]) -> None:
        """Changes the tokenizer, if the rules ask for lower case."""
        self.rules = rules
        self._tokenizer = tokenizer
        self._special_texts = set(special_tokens.values())
        self._template = InputTemplate(rules, special_tokens) if rules.template else None
        if rules.lowers_case:
            others = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])

    def encode_texts(self, prompt: str, texts: Sequence[str], cut: Cut | None) -> Iterator[EncodedInput]:
        if self._template:
            yield from self._encode_messages(self._template, prompt, [], texts, cut)
            return
        frame = self._single_frame
        for tokens in self._encode_all(prompt, texts):
            kept = cut.keep(tokens, cut.most_tokens - frame.size) if cut else tokens
            yield EncodedInput(frame.before + kept + frame.after, len(kept))

    def encode_pairs(self, prompt: str, query: str, texts: Sequence[str], cut: Cut | None) -> Iterator[EncodedInput]:
        if self._template:
            yield from self._encode_messages(self._template, prompt, [query], texts, cut)
            return
        frame = self._pair_frame
        whole_query = self._encode(prompt + query)
        for document in self._encode_all("", texts):
            first = whole_query
            second = document
            if cut:
                first_count, second_count = _share_room(len(first), len(second), cut.most_tokens - frame.size)
                first = cut.keep(first, first_count)
                second = cut.keep(second, second_count)
            tokens = frame.before + first + frame.between + second + frame.after
            second_segment = 0 if frame.second_segment is None else frame.second_segment + len(first)
            yield EncodedInput(tokens, len(first) + len(second), second_segment)

    def unpooled_tokens(self, prompt: str) -> int:
        """How many of the first tokens of a text with this prompt are left out of its vector."""
        if self.rules.pools_prompt or self._template or not prompt:
            return 0
        frame = self._single_frame
        tokens = frame.before + self._encode(prompt) + frame.after
        ends_specially = bool(tokens) and self._tokenizer.id_to_token(tokens[-1]) in self._special_texts
        return len(tokens) - 1 if ends_specially or frame.after else len(tokens)

    def beginning(self, text: str, most_tokens: int) -> str:
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return text if len(offsets) <= most_tokens else text[: offsets[most_tokens - 1][1]]

    def _encode(self, text: str) -> list[int]:
        return next(self._encode_all("", [text]))

    def _encode_all(self, prompt: str, texts: Sequence[str]) -> Iterator[list[int]]:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            prompted = [prompt + text for text in texts[start : start + _TEXTS_AT_ONCE]]
            for encoding in self._tokenizer.encode_batch_fast(prompted, add_special_tokens=False):
                yield encoding.ids

    def _encode_messages(
        self, template: InputTemplate, prompt: str, query: Sequence[str], texts: Sequence[str], cut: Cut | None
    ) -> Iterator[EncodedInput]:
        """A cut spares what the template writes before and after the texts, since the model reads its answer there."""
        one, other = (self._encode(template.render(prompt, [sample] * (len(query) + 1))) for sample in _SAMPLES)
        opening = _shared_length(one, other)
        closing = _shared_length(one[opening:][::-1], other[opening:][::-1])
        for text in texts:
            tokens = self._encode(template.render(prompt, [*query, text]))
            if cut and len(tokens) > cut.most_tokens:
                end = len(tokens) - closing
                kept = cut.keep(tokens[opening:end], cut.most_tokens - opening - closing)
                tokens = tokens[:opening] + kept + tokens[end:]
            yield EncodedInput(tokens, len(tokens) - opening - closing)

    @cached_property
    def _single_frame(self) -> _Frame:
        encoding = self._tokenizer.encode(_SAMPLES[0])
        start = encoding.special_tokens_mask.index(0)
        return _Frame(encoding.ids[:start], encoding.ids[start + len(self._encode(_SAMPLES[0])) :])

    @cached_property
    def _pair_frame(self) -> _Frame:
        encoding = self._tokenizer.encode(_SAMPLES[0], _SAMPLES[0])
        ids = encoding.ids
        length = len(self._encode(_SAMPLES[0]))
        first = encoding.special_tokens_mask.index(0)
        second = encoding.special_tokens_mask.index(0, first + length)
        has_two_types = self.rules.has_token_types and 1 in encoding.type_ids
        second_segment = encoding.type_ids.index(1) - length if has_two_types else None
        return _Frame(ids[:first], ids[second + length :], ids[first + length : second], second_segment)


def _share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text is cut first. If both must be, it gets the odd token."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (index for index, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))
