"""Cuts an image into crops as each family's processor does, and gives the text that stands around them."""

import hashlib
from collections.abc import Callable, Iterator
from math import ceil

from PIL import Image

from shard_proto.v1.control_pb2 import VisionPlan
from shard_proto.v1.engine_pb2 import Crop

Pieces = Iterator[str | Crop]
_IDEFICS_LONGEST = 4096
_XCOMPOSER_TILES_AMONG_SEVERAL = 6


def cut(image: Image.Image, plan: VisionPlan, *, among_several: bool) -> Pieces:
    return _TILINGS[plan.tiling](image, plan, among_several)


def _crop(image: Image.Image, length: int, tiles: int = 1, *, shrink: bool = False) -> Crop:
    pixels = image.tobytes()
    key = hashlib.blake2b(pixels, digest_size=16, salt=b"%d %d" % (image.width, shrink)).digest()
    return Crop(
        length=length, tiles=tiles, key=key, width=image.width, height=image.height, pixels=pixels, shrink=shrink
    )


def _tile(image: Image.Image, plan: VisionPlan, row: int, column: int) -> Crop:
    left, top = column * plan.tile, row * plan.tile
    return _crop(image.crop((left, top, left + plan.tile, top + plan.tile)), plan.tokens_per_side**2)


def _thumbnail(image: Image.Image, plan: VisionPlan) -> Crop:
    return _tile(image.resize((plan.tile, plan.tile), plan.resample), plan, 0, 0)


def _with_longest(image: Image.Image, plan: VisionPlan, longest: int, multiple: int) -> Image.Image:
    """Keeps the proportions, except that the shorter side is rounded up to a multiple."""
    ratio, is_wide = image.width / image.height, image.width >= image.height
    shorter = max(1, ceil(int(longest / ratio if is_wide else longest * ratio) / multiple)) * multiple
    return image.resize((longest, shorter) if is_wide else (shorter, longest), plan.resample)


def _idefics(image: Image.Image, plan: VisionPlan, _: bool) -> Pieces:
    fence = "<fake_token_around_image>"
    if plan.longest_edge or max(image.size) > _IDEFICS_LONGEST:
        image = _with_longest(image, plan, min(plan.longest_edge or _IDEFICS_LONGEST, _IDEFICS_LONGEST), 2)
    if plan.max_tiles > 1:
        image = _with_longest(image, plan, ceil(max(image.size) / plan.tile) * plan.tile, plan.tile)
    if plan.max_tiles > 1 and max(image.size) > plan.tile:
        for row in range(image.height // plan.tile):
            for column in range(image.width // plan.tile):
                yield from (f"{fence}<row_{row + 1}_col_{column + 1}>", _tile(image, plan, row, column))
            yield "\n"
        yield "\n"
    yield from (f"{fence}<global-img>", _thumbnail(image, plan), fence)


def _internvl(image: Image.Image, plan: VisionPlan, _: bool) -> Pieces:
    def misfit(grid: tuple[int, int]) -> tuple[float, int]:
        # Among grids of one shape: the largest that the image half fills, or else the smallest.
        count = grid[0] * grid[1]
        half_fills = 2 * image.width * image.height > count * plan.tile**2
        return abs(image.width / image.height - grid[0] / grid[1]), -count if half_fills else count

    counts = range(plan.min_tiles, plan.max_tiles + 1)
    grids = ((wide, count // wide) for count in counts for wide in range(count, 0, -1) if count % wide == 0)
    columns, rows = min(grids, key=misfit)
    stretched = image.resize((columns * plan.tile, rows * plan.tile), plan.resample)
    yield "<img>"
    yield from (_tile(stretched, plan, row, column) for row in range(rows) for column in range(columns))
    if plan.thumbnail and rows * columns > 1:
        yield _thumbnail(image, plan)
    yield "</img>"


def _xcomposer(image: Image.Image, plan: VisionPlan, among_several: bool) -> Pieces:
    most, tile, side = (
        _XCOMPOSER_TILES_AMONG_SEVERAL if among_several else plan.max_tiles,
        plan.tile,
        plan.tokens_per_side,
    )
    if is_tall := image.width < image.height:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    ratio = image.width / image.height
    wide = min(max(n for n in range(1, most + 1) if n * ceil(n / ratio) <= most), ceil(image.width / tile))
    scaled = image.resize((wide * tile, max(1, int(wide * tile / ratio))), plan.resample)
    padded = Image.new("RGB", (scaled.width, ceil(scaled.height / tile) * tile), "white")
    padded.paste(scaled)
    if is_tall:
        padded = padded.transpose(Image.Transpose.TRANSPOSE)
    # Each row of embeddings ends with a separator, and the overview with one more.
    yield _crop(padded, side * (side + 1) + 1, shrink=True)
    columns = padded.width // tile
    for top in range(0, padded.height, tile):
        yield _crop(padded.crop((0, top, padded.width, top + tile)), side * (side * columns + 1), columns)


_TILINGS: dict[str, Callable[[Image.Image, VisionPlan, bool], Pieces]] = {
    "idefics": _idefics,
    "internvl": _internvl,
    "xcomposer": _xcomposer,
}
