"""The size at which a whole tower sees an image, and the tokens that it then takes.

The router needs these without transformers. Each start checks them against the checkpoint's own processor, and to
agree with it on every size they round as it does.
"""

from math import ceil, floor, isqrt, sqrt
from typing import NamedTuple

from shard_proto.v1.control_pb2 import WholeImages
from shard_proto.v1.engine_pb2 import Crop

_MOST_ELONGATED = 200  # Qwen's processor refuses any more
_PATCHES_PER_TILE = 1024  # the scheduler counts a tower's work in tiles, and those of the tiling families have so many


class Size(NamedTuple):
    width: int
    height: int


class ShapeError(Exception):
    """The model's processor has no size for an image of this shape."""


def target_size(images: WholeImages, width: int, height: int) -> Size:
    """In pixels. Both sides are whole tokens."""
    columns, rows = _GRIDS[images.sizing](images, width, height)
    return Size(columns * images.token_side, rows * images.token_side)


def largest_size(images: WholeImages) -> Size:
    """One with about as many tokens as any image can have."""
    side = images.token_side
    if images.longest_edge:
        return target_size(images, images.longest_edge, images.longest_edge)
    tokens = images.max_pixels // side**2
    rows = max(count for count in range(1, isqrt(tokens) + 1) if tokens % count == 0)
    return Size(tokens // rows * side, rows * side)


def limit_tokens(images: WholeImages, most: int) -> None:
    """Has larger images scaled down to about so many tokens, if the model takes images of any size."""
    if images.sizing == "area":
        images.max_pixels = min(images.max_pixels, most * images.token_side**2)
        images.min_pixels = min(images.min_pixels, images.max_pixels)
    elif images.sizing == "edge":
        images.longest_edge = min(images.longest_edge, isqrt(most) * images.token_side)


def crop_of_size(images: WholeImages, size: Size) -> Crop:
    """It has no pixels yet."""
    rows = size.height // images.token_side
    tokens = rows * (size.width // images.token_side)
    separators = rows - 1 if images.HasField("row_end") else 0
    tiles = ceil(tokens * images.patches_per_token / _PATCHES_PER_TILE)
    return Crop(length=tokens + separators, tiles=tiles, width=size.width, height=size.height)


def row_ends(images: WholeImages, crop: Crop) -> range:
    """The offsets in a crop that hold an ordinary token, and no part of the image."""
    if not images.HasField("row_end"):
        return range(0)
    columns = crop.width // images.token_side
    return range(columns, crop.length, columns + 1)


def _grid_within_an_area(images: WholeImages, width: int, height: int) -> tuple[int, int]:
    """An image keeps its size, unless its area is out of bounds."""
    if max(width, height) > _MOST_ELONGATED * min(width, height):
        raise ShapeError(f"this model takes none with one side more than {_MOST_ELONGATED} times the other")
    side = images.token_side
    columns = round(width / side)
    rows = round(height / side)
    area = columns * rows * side**2
    if area > images.max_pixels:
        excess = sqrt(width * height / images.max_pixels)
        return max(1, floor(width / excess / side)), max(1, floor(height / excess / side))
    if area < images.min_pixels or not area:
        growth = sqrt(max(1, images.min_pixels) / (width * height))
        return ceil(width * growth / side), ceil(height * growth / side)
    return columns, rows


def _grid_of_a_budget(images: WholeImages, width: int, height: int) -> tuple[int, int]:
    """An image is scaled up or down, to as many tokens as the budget allows."""
    side = images.token_side
    budget = images.max_pixels // side**2
    scale = sqrt(images.max_pixels / (width * height))
    columns = floor(scale * width / side)
    rows = floor(scale * height / side)
    if not rows:
        return min(width // height, budget), 1
    if not columns:
        return 1, min(height // width, budget)
    return columns, rows


def _grid_within_an_edge(images: WholeImages, width: int, height: int) -> tuple[int, int]:
    """An image keeps its size, unless a side is too long."""
    excess = max(1, max(width, height) / images.longest_edge)
    columns = ceil(floor(width / excess) / images.token_side)
    rows = ceil(floor(height / excess) / images.token_side)
    if not (columns and rows):
        raise ShapeError(f"this model scales it to a length of {images.longest_edge}, which leaves less than a pixel")
    return columns, rows


def _fixed_grid(images: WholeImages, width: int, height: int) -> tuple[int, int]:
    """Every image is stretched to one square."""
    tokens = images.longest_edge // images.token_side
    return tokens, tokens


_GRIDS = {"area": _grid_within_an_area, "budget": _grid_of_a_budget, "edge": _grid_within_an_edge, "fixed": _fixed_grid}
