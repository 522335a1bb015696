"""Turns a chat with a vision-language model into tokens and crops, off the event loop."""

import asyncio
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby

from launcher.config.schema import ServerConfig
from launcher.images import sources, tiling
from launcher.images.decode import ImageError, decode
from launcher.router.requests.errors import full, invalid
from launcher.router.requests.request import Chat, Encoded
from launcher.text.codec import Codec
from shard_proto.v1.control_pb2 import Plan
from shard_proto.v1.engine_pb2 import Crop

warnings.filterwarnings("ignore", module="PIL")  # they are about a client's file, and nothing for the operator
_decoders = ThreadPoolExecutor(2, "images")  # few, since each may hold several copies of the largest image


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise invalid("messages", f"image {index + 1} {error}") from None


class Illustrator:
    def __init__(self, plan: Plan, codec: Codec) -> None:
        self._vision, self._context, self._codec = plan.model.vision, plan.max_context, codec
        self._undecoded_bytes = 0

    def render(self, chat: Chat) -> list[str]:
        """The texts before, between and after its images."""
        placeholder = self._vision.placeholder
        text = self._codec.render(chat.messages, chat.tools, placeholder)
        if (marked := text.count(placeholder)) != len(chat.images):
            why = "leave it out of the text" if marked > len(chat.images) else "the chat template drops images"
            raise invalid("messages", f"hold {len(chat.images)} images, but {placeholder} {marked} times; {why}")
        return text.split(placeholder)

    async def encode(self, chat: Chat, texts: Sequence[str], limits: ServerConfig) -> Encoded:
        if len(chat.images) > limits.max_images:
            raise invalid("messages", f"hold {len(chat.images)} images; server.max_images is {limits.max_images}")
        # What is yet to be fetched may be as large as is allowed.
        size = sum(limits.max_image_bytes if sources.is_remote(source) else len(source) for source in chat.images)
        if size and self._undecoded_bytes and self._undecoded_bytes + size > limits.max_image_queue_bytes:
            raise full("server.max_image_queue_bytes", limits.max_image_queue_bytes)
        self._undecoded_bytes += size
        try:
            return await self._encode(chat, texts, limits)
        finally:
            self._undecoded_bytes -= size

    async def _encode(self, chat: Chat, texts: Sequence[str], limits: ServerConfig) -> Encoded:
        files = []
        for index, source in enumerate(chat.images):
            with _naming(index):
                files.append(await sources.read(source, limits.image_hosts, limits.max_image_bytes))
        pool = _decoders if files else None  # text does not queue behind images
        return await asyncio.get_running_loop().run_in_executor(pool, self._join, texts, files, limits.max_image_pixels)

    def _join(self, texts: Sequence[str], files: Sequence[bytes], max_pixels: int) -> Encoded:
        tokens: list[int] = []
        crops: list[Crop] = []
        for is_text, run in groupby(self._pieces(texts, files, max_pixels), lambda piece: isinstance(piece, str)):
            if is_text:
                tokens += self._codec.encode("".join(map(str, run)), add_special_tokens=False)
            if not crops and tokens[: len(opening := self._codec.opening)] != opening:
                tokens[:0] = opening  # these families' templates may leave the BOS to the tokenizer
            for crop in (piece for piece in run if isinstance(piece, Crop)):
                crop.position = len(tokens)
                tokens += [self._vision.token] * crop.length
                crops.append(crop)
                if len(tokens) >= self._context:
                    raise invalid(
                        "messages", f"with their images, they take more than the context of {self._context} tokens"
                    )
        return Encoded(tokens, crops)

    def _pieces(self, texts: Sequence[str], files: Sequence[bytes], max_pixels: int) -> tiling.Pieces:
        for index, text in enumerate(texts):
            yield text
            if index < len(files):
                with _naming(index):
                    image = decode(files[index], max_pixels)
                yield from tiling.cut(image, self._vision, among_several=len(files) > 1)
