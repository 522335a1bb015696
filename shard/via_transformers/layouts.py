"""Finds the tensors that transformers needs in a checkpoint's files, and the format of each that is quantised."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shard.architecture.module_formats import unexplained
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.mismatch import mismatches
from shard.checkpoint.renaming import in_old_spelling, unwrapped
from shard.checkpoint.stored import FLOAT_TYPES, StoredTensor
from shard.formats.base import ExpectedTensor, PackedFormat
from shard.formats.choice import choose_format
from shard.formats.declared import Quantization, StoredModule
from shard.formats.fp4 import Fp4Format
from shard.formats.methods import read_quantization
from shard.formats.methods.fp8 import fp8_format
from shard.formats.slices import MatrixSlice

_INTEGER_TYPES = ("int64", "int32")
_ADVICE = "; serve "  # how the advice in a refusal of a format begins
_OWN_ADVICE = "the model's float weights, or a version in a format that docs/formats/quantisation.md lists"
# DeepSeek V4 says `fp8`, and keeps its experts as FP4 with FP8's kind of scales.
_FP4_EXPERTS = Fp4Format(".weight", fp8_format(rows=1, group=32).scales)
# How its names end, where transformers reads them but would save them otherwise.
_DEEPSEEK_ENDINGS = (
    (".weight_scale", ".scale"),
    (".weight_scale_inv", ".scale"),
    (".attn.norm.weight", ".attn.kv_norm.weight"),
)
# Where the language model stands in a checkpoint that has a tower too, in place of the start of its own names.
_NESTINGS = (("", "language_model."), ("", "model.language_model."), ("model.", "model.language_model."))


class Source(NamedTuple):
    """What the files hold of one tensor of the model."""

    shape: tuple[int, ...]
    parts: dict[str, StoredTensor]  # by the names that its format gives them; a plain tensor has one
    weight_format: PackedFormat | None = None

    @property
    def plain(self) -> StoredTensor:
        (stored,) = self.parts.values()
        return stored


class Match(NamedTuple):
    sources: dict[str, Source]  # by the names of one layout
    unused: set[str]
    problems: list[str]


@dataclass(frozen=True)
class Layouts:
    """What transformers can load a model from. It is plain data, since it travels as JSON."""

    shapes: list[dict[str, list[int]]]  # sets of tensors, any one of which will do; the last is as the model holds them
    optional: list[str]  # such as a tied head
    integers: list[str]
    aliases: dict[str, list[str]]  # the other names under which a tensor may be stored
    base_prefix: str  # what the names in a base model's checkpoint lack

    def match(self, found: Mapping[str, StoredTensor], config_json: Mapping[str, Any]) -> Match:
        """Of the first layout that is complete. If none is, raises the problems of the nearest."""
        quantization = read_formats(config_json)
        failures = []
        for shapes in self.shapes:
            match = _Matcher(self, found, quantization).match(shapes)
            if not match.problems:
                return match
            failures.append(match)
        raise CheckpointError(*min(failures, key=lambda match: len(match.unused)).problems)


def read_formats(config_json: Mapping[str, Any]) -> Quantization | None:
    try:
        quantization = read_quantization(config_json)
    except CheckpointError as error:
        raise _with_advice_that_works(error) from None
    if quantization and config_json.get("expert_dtype") == "fp4":
        return replace(quantization, formats=(*quantization.formats, _FP4_EXPERTS))
    return quantization


def _with_advice_that_works(error: CheckpointError) -> CheckpointError:
    """The usual advice includes `model.quantize`, which needs a native family."""
    problems = []
    for problem in error.problems:
        cause, has_advice, _ = problem.partition(_ADVICE)
        problems.append(cause + _ADVICE + _OWN_ADVICE if has_advice else problem)
    return CheckpointError(*problems)


class _Matcher:
    """It serves for one layout."""

    def __init__(self, layouts: Layouts, found: Mapping[str, StoredTensor], quantization: Quantization | None) -> None:
        self._layouts = layouts
        self._quantization = quantization
        self._found = dict(found)
        self._stored_names = unwrapped(found)
        if quantization and _FP4_EXPERTS in quantization.formats:  # their bytes are stored as signed ones
            self._found |= {name: replace(each, dtype="uint8") for name, each in found.items() if each.dtype == "int8"}
        self._expected: dict[str, ExpectedTensor] = {}
        self._located: dict[str, str] = {}  # the stored name of each expected tensor that is there

    def match(self, shapes: Mapping[str, list[int]]) -> Match:
        optional = set(self._layouts.optional)
        sources = {}
        for name, shape in shapes.items():
            if name not in optional or self._is_stored(name):
                sources[name] = self._source(name, tuple(shape))
        expected_shapes = {name: each.shape for name, each in self._expected.items()}
        dtypes = {name: each.dtypes for name, each in self._expected.items()}
        problems = mismatches(expected_shapes, self._located, self._found, dtypes)
        unused = self._found.keys() - self._located.values()
        if self._quantization and not problems:
            try:
                unused = unexplained(unused, self._found)
            except CheckpointError as error:
                raise _with_advice_that_works(error) from None
        return Match(sources, unused, problems)

    def _is_stored(self, name: str) -> bool:
        """A quantised matrix may have none of its tensors under its own name."""
        module = name.removesuffix(".weight")
        return any(map(self._stored_name, (name, f"{module}.qweight", f"{module}.weight_packed")))

    def _source(self, name: str, shape: tuple[int, ...]) -> Source:
        weight_format = None
        dtypes = _INTEGER_TYPES if name in self._layouts.integers else FLOAT_TYPES
        expected = {"weight": ExpectedTensor(name, shape, dtypes)}
        if len(shape) == 2 and name.endswith(".weight"):
            matrix = MatrixSlice.whole(name.removesuffix(".weight"), *shape)
            chosen = choose_format(StoredModule(matrix, self._look_up), self._quantization)
            if isinstance(chosen, PackedFormat):
                weight_format = chosen
                expected = chosen.stored_tensors(matrix)
        elif self._quantization and len(shape) == 3:
            self._refuse_quantised_stack(name)

        parts = {}
        for key, each in expected.items():
            self._expected[each.name] = each
            if stored_name := self._stored_name(each.name):
                self._located[each.name] = stored_name
                parts[key] = self._found[stored_name]
        return Source(shape, parts, weight_format)

    def _refuse_quantised_stack(self, name: str) -> None:
        stored = self._look_up(name) or self._look_up(f"{name}_blocks")
        if stored and stored.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"{name} is a quantised stack of experts, which only a native family can read; serve the model's "
                "float weights, or a quantised version that has a matrix for each expert"
            )

    def _look_up(self, name: str) -> StoredTensor | None:
        stored_name = self._stored_name(name)
        return self._found[stored_name] if stored_name else None

    def _stored_name(self, name: str) -> str | None:
        spellings = [name, in_old_spelling(name), *self._layouts.aliases.get(name, ())]
        spellings += [name.removesuffix(usual) + own for usual, own in _DEEPSEEK_ENDINGS if name.endswith(usual)]
        for spelling in spellings:
            nested = [new + spelling.removeprefix(old) for old, new in _NESTINGS if spelling.startswith(old)]
            for candidate in (spelling, spelling.removeprefix(self._layouts.base_prefix), *nested):
                if candidate in self._stored_names:
                    return self._stored_names[candidate]
        return None
