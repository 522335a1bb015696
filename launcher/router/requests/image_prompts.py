"""Turns a chat with a vision-language model into tokens and crops, off the event loop."""

import asyncio
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from launcher.config.schema import ServerConfig
from launcher.images import sources, tiling
from launcher.images.decode import ImageError, decode
from launcher.router.requests.errors import invalid, overloaded
from launcher.router.requests.request import Chat, Encoded
from launcher.text.codec import Codec
from shard_proto.v1.control_pb2 import Plan
from shard_proto.v1.engine_pb2 import Crop

warnings.filterwarnings("ignore", module="PIL")  # they are about a client's file, and nothing for the operator
_decoder_threads = ThreadPoolExecutor(2, "images")  # few, since each may hold several copies of the largest image


class ImagePrompts:
    def __init__(self, plan: Plan, codec: Codec) -> None:
        self._vision = plan.model.vision
        self._max_context = plan.max_context
        self._codec = codec
        # The files of all chats that are inside `encode`. Once a chat is a job, the service counts its pixels.
        self._undecoded_bytes = 0

    def render(self, chat: Chat) -> list[str]:
        """The texts before, between and after the chat's images: always one more than there are images."""
        placeholder = self._vision.placeholder
        text = self._codec.render(chat.messages, chat.tools, placeholder)
        images = len(chat.images)
        placeholders = text.count(placeholder)
        if placeholders != images:
            why = "leave it out of the text" if placeholders > images else "the chat template drops images"
            raise invalid("messages", f"hold {images} images, but {placeholder} {placeholders} times; {why}")
        return text.split(placeholder)

    async def encode(self, chat: Chat, texts: Sequence[str], limits: ServerConfig) -> Encoded:
        """`texts` is what `render` gave for the chat."""
        if len(chat.images) > limits.max_images:
            raise invalid("messages", f"hold {len(chat.images)} images; server.max_images is {limits.max_images}")
        with self._room_for_files(chat, limits):
            files = await _read_files(chat, limits)
            threads = _decoder_threads if files else None  # text does not queue behind images
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(threads, self._assemble, texts, files, limits.max_image_pixels)

    @contextmanager
    def _room_for_files(self, chat: Chat, limits: ServerConfig) -> Iterator[None]:
        # What is yet to be fetched may be as large as is allowed.
        size = sum(limits.max_image_bytes if sources.is_remote(source) else len(source) for source in chat.images)
        is_over_limit = self._undecoded_bytes + size > limits.max_image_queue_bytes
        if size and self._undecoded_bytes and is_over_limit:  # a chat that is alone always has room
            raise overloaded("server.max_image_queue_bytes", limits.max_image_queue_bytes)
        self._undecoded_bytes += size
        try:
            yield
        finally:
            self._undecoded_bytes -= size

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
            tokens += [self._vision.token] * part.length
            crops.append(part)
            if len(tokens) >= self._max_context:
                problem = f"with their images, they take more than the context of {self._max_context} tokens"
                raise invalid("messages", problem)
        tokens += self._tokenize(text, is_first=not crops)
        return Encoded(tokens, crops)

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


async def _read_files(chat: Chat, limits: ServerConfig) -> list[bytes]:
    files = []
    for index, source in enumerate(chat.images):
        with _blaming_image(index):
            files.append(await sources.read(source, limits.image_hosts, limits.max_image_bytes))
    return files


@contextmanager
def _blaming_image(index: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise invalid("messages", f"image {index + 1} {error}") from None
