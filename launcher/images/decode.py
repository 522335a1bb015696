"""Reads an image file the way a viewer would show it."""

import io

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_LONGEST_SIDE = 65535  # resizing takes memory by the side, whatever the area
_16_TO_8_BITS = 65535 / 255
_UPRIGHT = 1
_ROWS_AT_ONCE = 256


class ImageError(Exception):
    """Its message goes on from the image's name, as in "image 2 is damaged"."""


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """Of an animation, it gives the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        _check_size(image, max_pixels)  # so far only the header has been read
        image.load()
        return as_shown(image)
    except UnidentifiedImageError:
        raise ImageError(f"is not one of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"has too many pixels; server.max_image_pixels is {max_pixels}") from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # each decoder has its own ways to fail
        raise ImageError(f"is damaged: {error}") from None


def _check_size(image: Image.Image, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        raise ImageError(f"has {image.width} x {image.height} pixels; server.max_image_pixels is {max_pixels}")
    if max(image.size) > _LONGEST_SIDE:
        raise ImageError(f"has a side of {max(image.size)} pixels; the limit is {_LONGEST_SIDE}")


def as_shown(image: Image.Image) -> Image.Image:
    """Upright and in RGB, with anything transparent on white."""
    return _in_rgb(_upright(image))


def _upright(image: Image.Image) -> Image.Image:
    try:
        is_turned = image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT) != _UPRIGHT
        return ImageOps.exif_transpose(image) if is_turned else image  # that would copy even an upright one
    except MemoryError:
        raise
    except Exception:  # cameras write all kinds of broken metadata around a good picture
        return image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which a conversion would clip
        image = image.convert("I").point(lambda value: value / _16_TO_8_BITS).convert("L")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    on_white = Image.new("RGB", image.size)
    for top in range(0, image.height, _ROWS_AT_ONCE):  # in strips, since each step copies what it works on
        strip = image.crop((0, top, image.width, min(image.height, top + _ROWS_AT_ONCE))).convert("RGBA")
        on_white.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), (0, top))
    return on_white
