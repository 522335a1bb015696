"""The messages of Anthropic's API, and the blocks of their content."""

from typing import Annotated, Any, Literal

from pydantic import Field

from launcher.router.requests.chats import AcceptStringAsParts, ChatBuilder
from launcher.router.requests.errors import invalid
from launcher.router.requests.validation import LooseBody

_BY_TYPE = Field(discriminator="type")
_FAIL_FAST = Field(fail_fast=True)


class Text(LooseBody):
    type: Literal["text"]
    text: str


Texts = Annotated[list[Text], _FAIL_FAST, AcceptStringAsParts]


class _Base64Source(LooseBody):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _UrlSource(LooseBody):
    type: Literal["url"]
    url: str


class _Image(LooseBody):
    type: Literal["image"]
    source: Annotated[_Base64Source | _UrlSource, _BY_TYPE]


class _TextSource(LooseBody):
    type: Literal["text"]
    data: str


class _ContentSource(LooseBody):
    type: Literal["content"]
    content: Texts


class _Document(LooseBody):
    type: Literal["document"]
    source: Annotated[_TextSource | _ContentSource, _BY_TYPE]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        source = self.source
        texts = [source.data] if isinstance(source, _TextSource) else [block.text for block in source.content]
        return "\n".join(filter(None, [self.title, self.context, *texts]))


class _SearchResult(LooseBody):
    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *(block.text for block in self.content)])


class _ToolReference(LooseBody):
    """It would load a deferred tool, but here the model sees all tools from the start."""

    type: Literal["tool_reference"]
    text: Annotated[str, Field(alias="tool_name")]


class _Thinking(LooseBody):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(LooseBody):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


_InResult = Annotated[Text | _Image | _Document | _SearchResult | _ToolReference, _BY_TYPE]


class _ToolResult(LooseBody):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_InResult], _FAIL_FAST, AcceptStringAsParts] = []
    is_error: bool = False

    def add_to(self, builder: ChatBuilder) -> None:
        texts = [block.text for block in self.content if not isinstance(block, _Image)]
        images = [block.source.url for block in self.content if isinstance(block, _Image)]
        builder.add_result(self.tool_use_id, ["Error:", *texts] if self.is_error else texts, images)


_Block = Annotated[Text | _Image | _Document | _SearchResult | _Thinking | _ToolUse | _ToolResult, _BY_TYPE]
_ROLE_OF_BLOCK = {_Image: "user", _ToolResult: "user", _Thinking: "assistant", _ToolUse: "assistant"}


class Message(LooseBody):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], _FAIL_FAST, AcceptStringAsParts]

    def add_to(self, builder: ChatBuilder) -> None:
        # Results come first, since templates want them right after their calls.
        for block in sorted(self.content, key=lambda block: not isinstance(block, _ToolResult)):
            if _ROLE_OF_BLOCK.get(type(block), self.role) != self.role:
                raise invalid("messages", f"a message of role {self.role} cannot hold a block of type {block.type}")
            if isinstance(block, _ToolResult):
                block.add_to(builder)
            elif isinstance(block, _Image):
                builder.add_image(block.source.url)
            elif isinstance(block, _Thinking):
                builder.add_reasoning(block.thinking)
            elif isinstance(block, _ToolUse):
                builder.add_call(block.id, block.name, block.input)
            else:
                builder.add_text(self.role, block.text)
