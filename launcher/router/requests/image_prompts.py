"""Turns a chat with a vision-language model into tokens and crops."""

import secrets
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from launcher.config.schema import ServerConfig
from launcher.images import sources, tiling
from launcher.images.decode import ImageError, decode
from launcher.router.requests.errors import Overflow, invalid, too_long
from launcher.router.requests.prepared import NeedsImages
from launcher.router.requests.request import Chat, Encoded
from launcher.text.codec import Codec
from shard.architecture.vision.sizing import limit_tokens, row_ends
from shard_proto.v1.control_pb2 import Plan, VisionPlan
from shard_proto.v1.engine_pb2 import Crop

warnings.filterwarnings("ignore", module="PIL")  # they are about a client's file, and nothing for the operator
_LONGEST_URL = (1 << 16) + 1  # one more than httpx takes
_LARGEST_IMAGES_IN_A_CONTEXT = 2  # so that one leaves room for a question and an answer


class ImagePrompts:
    def __init__(self, plan: Plan, codec: Codec) -> None:
        self._vision = VisionPlan()
        self._vision.CopyFrom(plan.model.vision)
        self._is_whole = self._vision.HasField("whole")
        if self._is_whole:
            limit_tokens(self._vision.whole, plan.max_context // _LARGEST_IMAGES_IN_A_CONTEXT)
        self._max_context = plan.max_context
        self._codec = codec

    def handles(self, chat: Chat) -> bool:
        """The families that cut images into tiles have their own way to open a prompt, with images or without."""
        return bool(chat.images) or not self._is_whole

    def encode(self, chat: Chat, limits: ServerConfig, fetched: Mapping[int, bytes]) -> Encoded:
        """`fetched` has the files of the images that are given by a URL, by their place in the chat."""
        texts = self._render(chat)
        if len(chat.images) > limits.max_images:
            raise invalid("messages", f"hold {len(chat.images)} images; server.max_images is {limits.max_images}")
        urls = {index: str(source) for index, source in enumerate(chat.images) if sources.is_remote(source)}
        if urls and not fetched:
            raise NeedsImages({index: url[:_LONGEST_URL] for index, url in urls.items()})
        files = []
        for index, source in enumerate(chat.images):
            with _blaming_image(index):
                files.append(fetched[index] if index in urls else sources.read(source, limits.max_image_bytes))
        return self._assemble(texts, files, limits.max_image_pixels)

    def _render(self, chat: Chat) -> list[str]:
        """The texts before, between and after the chat's images: always one more than there are images."""
        placeholder = self._vision.placeholder
        # A placeholder that the client has typed is hidden from the search for those that the template writes.
        disguise = secrets.token_hex()
        if self._is_whole:
            chat = _with_replaced_text(chat, placeholder, disguise)
        text = self._codec.render(chat.messages, chat.tools, placeholder, chat.options)
        images = len(chat.images)
        placeholders = text.count(placeholder)
        if placeholders != images:
            why = "leave it out of the text" if placeholders > images else "the chat template drops images"
            raise invalid("messages", f"hold {images} images, but {placeholder} {placeholders} times; {why}")
        return [part.replace(disguise, placeholder) for part in text.split(placeholder)]

    def _assemble(self, texts: Sequence[str], files: Sequence[bytes], max_pixels: int) -> Encoded:
        tokens: list[int] = []
        crops: list[Crop] = []
        text = ""  # all that stands between two crops is tokenized as one text
        for part in self._parts(texts, files, max_pixels):
            if isinstance(part, str):
                text += part
                continue
            tokens += self._tokenize(text, is_first=not crops)
            text = ""
            part.position = len(tokens)
            tokens += self._tokens_of(part)
            crops.append(part)
            if len(tokens) >= self._max_context:
                problem = f"with their images, they take more than the context of {self._max_context} tokens"
                raise too_long("messages", problem, Overflow(len(tokens), self._max_context))
        tokens += self._tokenize(text, is_first=not crops)
        return Encoded(tokens, crops)

    def _tokens_of(self, crop: Crop) -> list[int]:
        tokens = [self._vision.token] * crop.length
        for offset in row_ends(self._vision.whole, crop):
            tokens[offset] = self._vision.whole.row_end
        return tokens

    def _tokenize(self, text: str, *, is_first: bool) -> list[int]:
        tokens = self._codec.encode(text, add_special_tokens=False)
        if not is_first:
            return tokens
        # These families' templates may leave the BOS to the tokenizer.
        opening = self._codec.opening_tokens
        has_opening = tokens[: len(opening)] == opening
        return tokens if has_opening else opening + tokens

    def _parts(self, texts: Sequence[str], files: Sequence[bytes], max_pixels: int) -> tiling.PromptParts:
        """Decodes each image only when its turn comes, so that a prompt that is too long is refused early."""
        for index, file in enumerate(files):
            yield texts[index]
            with _blaming_image(index):
                image = decode(file, max_pixels)
                yield from tiling.cut(image, self._vision, among_several=len(files) > 1)
        yield texts[-1]


async def fetch_images(urls: Mapping[int, str], limits: ServerConfig) -> dict[int, bytes]:
    """This only waits, so it is the router's own work."""
    files = {}
    for index, url in urls.items():
        with _blaming_image(index):
            files[index] = await sources.fetch(url, limits.image_hosts, limits.max_image_bytes)
    return files


def _with_replaced_text(chat: Chat, old: str, new: str) -> Chat:
    def visit(value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(old, new)
        if isinstance(value, Mapping):
            return {visit(key): visit(item) for key, item in value.items()}
        return [visit(item) for item in value] if isinstance(value, list | tuple) else value

    tools = chat.tools and replace(chat.tools, functions=visit(chat.tools.functions))
    options = replace(chat.options, variables=visit(chat.options.variables))
    return replace(chat, messages=visit(chat.messages), tools=tools, options=options)


@contextmanager
def _blaming_image(index: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise invalid("messages", f"image {index + 1} {error}") from None
