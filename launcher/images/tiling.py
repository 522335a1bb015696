"""Cuts an image into crops as each family's processor does, and gives the text that stands around them."""

import hashlib
from collections.abc import Iterator
from math import ceil

from PIL import Image

from launcher.images.decode import ImageError
from shard.architecture.vision.sizing import ShapeError, crop_of_size, target_size
from shard_proto.v1.control_pb2 import VisionPlan
from shard_proto.v1.engine_pb2 import Crop

PromptParts = Iterator[str | Crop]

_IDEFICS_LONGEST_SIDE = 4096
_IDEFICS_FENCE = "<fake_token_around_image>"
_XCOMPOSER_TILES_AMONG_SEVERAL = 6


def cut(image: Image.Image, plan: VisionPlan, *, among_several: bool) -> PromptParts:
    """`among_several` says that the prompt has other images too."""
    if plan.HasField("whole"):
        return _keep_whole(image, plan)
    match plan.tiling:
        case "idefics":
            return _cut_idefics(image, plan)
        case "internvl":
            return _cut_internvl(image, plan)
        case "xcomposer":
            max_tiles = _XCOMPOSER_TILES_AMONG_SEVERAL if among_several else plan.max_tiles
            return _cut_xcomposer(image, plan, max_tiles)
    raise ValueError(f"there is no tiling called {plan.tiling!r}")


def _crop(image: Image.Image, *, length: int, tiles: int = 1, is_overview: bool = False) -> Crop:
    """`length` is the number of prompt positions that it fills."""
    pixels = image.tobytes()
    # The same bytes give other embeddings at another width, or when they are shrunk.
    salt = b"%d %d" % (image.width, is_overview)
    key = hashlib.blake2b(pixels, digest_size=16, salt=salt).digest()
    return Crop(
        length=length,
        tiles=tiles,
        key=key,
        width=image.width,
        height=image.height,
        pixels=pixels,
        is_overview=is_overview,
    )


def _keep_whole(image: Image.Image, plan: VisionPlan) -> PromptParts:
    """Only resizes it. The rest of the processor's work is done in the shard, since floats take four times the room."""
    whole = plan.whole
    try:
        size = target_size(whole, image.width, image.height)
    except ShapeError as error:
        raise ImageError(f"has {image.width} x {image.height} pixels: {error}") from None
    shape = crop_of_size(whole, size)
    crop = _crop(image.resize(size, plan.resample), length=shape.length, tiles=shape.tiles)
    crop.columns = size.width // whole.token_side if whole.is_grid else 0
    crop.is_bidirectional = whole.is_bidirectional
    yield whole.opening
    yield crop
    yield whole.closing


def _tile(image: Image.Image, plan: VisionPlan, row: int, column: int) -> Crop:
    left = column * plan.tile
    top = row * plan.tile
    square = image.crop((left, top, left + plan.tile, top + plan.tile))
    return _crop(square, length=plan.tokens_per_side**2)


def _thumbnail(image: Image.Image, plan: VisionPlan) -> Crop:
    square = image.resize((plan.tile, plan.tile), plan.resample)
    return _crop(square, length=plan.tokens_per_side**2)


def _round_up(length: int, multiple: int) -> int:
    return ceil(length / multiple) * multiple


def _cut_idefics(image: Image.Image, plan: VisionPlan) -> PromptParts:
    """Gives labelled tiles row by row, and then a thumbnail."""
    if plan.longest_edge or max(image.size) > _IDEFICS_LONGEST_SIDE:
        longest = min(plan.longest_edge or _IDEFICS_LONGEST_SIDE, _IDEFICS_LONGEST_SIDE)
        image = _scale(image, plan, longest, shorter_multiple=2)
    is_tiled = plan.max_tiles > 1
    if is_tiled:
        image = _scale(image, plan, _round_up(max(image.size), plan.tile), shorter_multiple=plan.tile)
    if is_tiled and max(image.size) > plan.tile:
        for row in range(image.height // plan.tile):
            for column in range(image.width // plan.tile):
                yield f"{_IDEFICS_FENCE}<row_{row + 1}_col_{column + 1}>"
                yield _tile(image, plan, row, column)
            yield "\n"
        yield "\n"
    yield f"{_IDEFICS_FENCE}<global-img>"
    yield _thumbnail(image, plan)
    yield _IDEFICS_FENCE


def _scale(image: Image.Image, plan: VisionPlan, longest: int, *, shorter_multiple: int) -> Image.Image:
    """Keeps the proportions, except that the shorter side is rounded up to a multiple."""
    aspect_ratio = image.width / image.height
    is_wide = image.width >= image.height
    exact_shorter = longest / aspect_ratio if is_wide else longest * aspect_ratio
    shorter = _round_up(max(1, int(exact_shorter)), shorter_multiple)
    size = (longest, shorter) if is_wide else (shorter, longest)
    return image.resize(size, plan.resample)


def _cut_internvl(image: Image.Image, plan: VisionPlan) -> PromptParts:
    """Stretches the image over a grid and gives its tiles, and then perhaps a thumbnail."""
    columns, rows = _closest_grid(image, plan)
    stretched = image.resize((columns * plan.tile, rows * plan.tile), plan.resample)
    yield "<img>"
    for row in range(rows):
        for column in range(columns):
            yield _tile(stretched, plan, row, column)
    if plan.thumbnail and rows * columns > 1:
        yield _thumbnail(image, plan)
    yield "</img>"


def _closest_grid(image: Image.Image, plan: VisionPlan) -> tuple[int, int]:
    """The columns and rows whose shape is closest to the image's."""

    def misfit(grid: tuple[int, int]) -> tuple[float, int]:
        columns, rows = grid
        distortion = abs(image.width / image.height - columns / rows)
        # Among grids of one shape, the largest that the image half fills is best, or else the smallest.
        tiles = columns * rows
        is_half_filled = 2 * image.width * image.height > tiles * plan.tile**2
        size_rank = -tiles if is_half_filled else tiles
        return distortion, size_rank

    grids = []
    for tiles in range(plan.min_tiles, plan.max_tiles + 1):
        for columns in range(tiles, 0, -1):
            if tiles % columns == 0:
                grids.append((columns, tiles // columns))
    return min(grids, key=misfit)


def _cut_xcomposer(image: Image.Image, plan: VisionPlan, max_tiles: int) -> PromptParts:
    """Gives an overview, and then each row of tiles as one crop."""
    padded = _pad_to_tiles(image, plan, max_tiles)
    side = plan.tokens_per_side
    # Each row of embeddings ends with a separator, and the overview with one more.
    yield _crop(padded, length=side * (side + 1) + 1, is_overview=True)
    columns = padded.width // plan.tile
    for top in range(0, padded.height, plan.tile):
        strip = padded.crop((0, top, padded.width, top + plan.tile))
        yield _crop(strip, length=side * (side * columns + 1), tiles=columns)


def _pad_to_tiles(image: Image.Image, plan: VisionPlan, max_tiles: int) -> Image.Image:
    """Scales the longer side to whole tiles, and fills up the shorter one with white."""
    is_tall = image.width < image.height
    if is_tall:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    aspect_ratio = image.width / image.height

    def tiles_needed(columns: int) -> int:
        return columns * ceil(columns / aspect_ratio)

    most_columns = max(count for count in range(1, max_tiles + 1) if tiles_needed(count) <= max_tiles)
    columns = min(most_columns, ceil(image.width / plan.tile))
    width = columns * plan.tile
    height = max(1, int(width / aspect_ratio))
    padded = Image.new("RGB", (width, _round_up(height, plan.tile)), "white")
    padded.paste(image.resize((width, height), plan.resample))
    if is_tall:
        padded = padded.transpose(Image.Transpose.TRANSPOSE)
    return padded
