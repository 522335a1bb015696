"""What a client can ask of a model that embeds or reranks, in the spellings of the servers that clients know."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from launcher.router.requests.request import Priority, TokenIds
from launcher.router.requests.validation import AcceptWholeFloat, Body, DescribedAs, also_takes, at_most

MAX_INPUTS = 2048  # of one call
_MAX_NAME_LENGTH = 256

_Count = Annotated[int, Field(ge=1), AcceptWholeFloat]
_Input = Annotated[Any, DescribedAs(str | TokenIds)]
_Name = Annotated[str, Field(max_length=_MAX_NAME_LENGTH)]
_Side = Annotated[Literal["left", "right"], BeforeValidator(lambda side: side.lower() if type(side) is str else side)]
_COHERES_TRUNCATE = {"NONE": (False, None), "START": (True, "left"), "END": (True, "right")}


def _check_truncate(value: Any) -> Any:
    if not (isinstance(value, bool) or (isinstance(value, str) and value in _COHERES_TRUNCATE)):
        raise ValueError("should be true, false, 'NONE', 'START' or 'END'")
    return value


class InputFields(Body):
    model: str | None = None
    user: str | None = None
    priority: Priority | None = None

    prompt_name: _Name | None = None
    instruction: str | None = None

    truncate: Annotated[bool | Literal["NONE", "START", "END"], BeforeValidator(_check_truncate)] = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AcceptWholeFloat] | None = None  # -1 is the model's limit
    truncation_direction: _Side | None = None
    truncation_side: _Side | None = None

    # Other servers can change these, and the result with them.
    add_special_tokens: Literal[True] = True
    use_activation: Literal[True] = True

    @property
    def truncates(self) -> bool:
        asked = _COHERES_TRUNCATE[self.truncate][0] if isinstance(self.truncate, str) else self.truncate
        return asked or self.truncate_prompt_tokens is not None

    @property
    def side_to_cut(self) -> str | None:
        implied = _COHERES_TRUNCATE[self.truncate][1] if isinstance(self.truncate, str) else None
        return self.truncation_direction or self.truncation_side or implied


def _as_list_of_inputs(value: Any) -> Any:
    is_one_input = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_one_input else value


class EmbedFields(InputFields):
    # The preparation checks each, since an error of a union would speak of all its members.
    input: Annotated[list[_Input], at_most(MAX_INPUTS), also_takes(_Input, _as_list_of_inputs)]
    input_type: _Name | None = None
    task: _Name | None = None  # Jina's name for it
    dimensions: _Count | None = None
    normalize: bool | None = None
    normalized: bool | None = None  # Jina's


class TokenInput(Body):
    input: TokenIds


_WITH_TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_Document = Annotated[Any, WithJsonSchema(_WITH_TEXT)]


def _text_of_document(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and "text" in document else document


class RerankFields(InputFields):
    query: str
    documents: Annotated[
        list[Annotated[str, also_takes(_Document, _text_of_document)]], Field(fail_fast=True), at_most(MAX_INPUTS)
    ]
    top_n: Annotated[int, Field(ge=0), AcceptWholeFloat] = 0  # 0 is all
    raw_scores: bool = False
    max_tokens_per_doc: _Count | None = None

    @property
    def truncates(self) -> bool:
        return super().truncates or self.max_tokens_per_doc is not None
