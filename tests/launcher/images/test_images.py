"""Photos as people have them, and where they may come from."""

import asyncio
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from launcher.images import sources, tiling
from launcher.images.decode import FORMATS, ImageError, decode
from shard_proto.v1.control_pb2 import VisionPlan
from shard_proto.v1.engine_pb2 import Crop
from tests.support.vision import data_url, file_of, picture

PHOTO = picture(60, 40)


def sideways(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # turn it clockwise to show it
    return file_of(PHOTO.rotate(90, expand=True), kind, exif=exif, quality=95)


GREY = PHOTO.convert("L")
WHITE = Image.new("RGB", PHOTO.size, "white")
CASES = {
    "rotated JPEG": (sideways("JPEG"), PHOTO),
    "rotated WebP": (sideways("WEBP"), PHOTO),
    "broken EXIF": (file_of(PHOTO, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff", quality=95), PHOTO),
    "CMYK": (file_of(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO),
    "grey": (file_of(GREY), GREY),
    "16-bit grey": (file_of(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "transparent": (file_of(Image.new("RGBA", PHOTO.size)), WHITE),
    "transparent grey": (file_of(Image.new("LA", PHOTO.size)), WHITE),
    "transparent palette": (file_of(Image.new("P", PHOTO.size), "GIF", transparency=0), WHITE),
    "animation": (file_of(PHOTO, "WEBP", save_all=True, append_images=[WHITE], lossless=True), PHOTO),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_an_image_is_read_as_a_viewer_shows_it(case):
    data, expected = CASES[case]
    assert np.abs(np.asarray(decode(data, 2400), int) - np.asarray(expected.convert("RGB"))).mean() < 5


def test_pixels_are_counted_before_decoding(monkeypatch):
    data = file_of(PHOTO)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(ImageError, match="has 60 x 40 pixels"):
        decode(data, 2399)


def test_a_thin_or_oddly_transparent_image_is_refused():
    text = PngImagePlugin.PngInfo()
    text.add_text("transparency", "yes")
    for data, message in [
        (file_of(Image.new("1", (70_000, 1))), "has a side of 70000"),
        (file_of(PHOTO, pnginfo=text), "damaged"),
    ]:
        with pytest.raises(ImageError, match=message):
            decode(data, 10**6)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@given(st.sampled_from(FORMATS), st.integers(0, 400), st.binary(max_size=4), st.booleans())
def test_a_damaged_file_is_read_or_refused(kind, at, noise, cut_short):
    data = file_of(PHOTO, kind)
    rest = b"" if cut_short else data[at + len(noise) :]
    with contextlib.suppress(ImageError):
        assert decode(data[:at] + noise + rest, 10**6).mode == "RGB"


@pytest.mark.parametrize("name", ["idefics", "internvl", "xcomposer"])
@given(st.sampled_from([1, 2, 31, 32, 33, 500, 9000]), st.integers(1, 70), st.booleans())
def test_any_shape_gives_whole_tiles(name, one, other, tall):
    plan = VisionPlan(
        tiling=name, tile=32, tokens_per_side=4, longest_edge=96, min_tiles=1, max_tiles=12, thumbnail=True
    )
    image = Image.new("RGB", (other, one) if tall else (one, other))
    crops = [piece for piece in tiling.cut(image, plan, among_several=False) if isinstance(piece, Crop)]
    assert 1 <= sum(crop.tiles for crop in crops) <= 13
    assert all(crop.is_overview or len(crop.pixels) == crop.tiles * 32 * 32 * 3 for crop in crops)


@pytest.fixture
def site():
    """The address of a host that serves files, and the paths that it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if "?" in self.path else 404 if self.path == "/absent" else 200)
            self.send_header("location", self.path.partition("?")[2])
            self.end_headers()
            self.wfile.write(b"x" * (1000 if self.path == "/large" else 3))
            if self.path == "/slow":
                self.rfile.read(1)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def read(source, hosts=()):
    return asyncio.run(sources.fetch(source, hosts, 100)) if sources.is_remote(source) else sources.read(source, 100)


def test_only_listed_hosts_are_asked(site, monkeypatch):
    host, asked = site
    with pytest.raises(ImageError, match="image_hosts does not list"):
        read(f"http://{host}/a")
    assert asked == []
    assert read(f"http://{host}/a?/b", [host]) == b"xxx"
    unlisted = f"http://{host.replace('127.0.0.1', 'localhost')}/c"
    for path, message in {
        f"/a?{unlisted}": "does not list",
        "/absent": "404",
        "/large": "max_image_bytes",
        "/?/?/?/?/": "redirects",
    }.items():
        with pytest.raises(ImageError, match=message):
            read(f"http://{host}{path}", [host])
    assert "/c" not in asked
    monkeypatch.setattr(sources, "_FETCH_SECONDS", 0.2)
    with pytest.raises(ImageError, match="not fetched within"):
        read(f"http://{host}/slow", [host])


def test_data_urls_are_read_and_paths_are_not(tmp_path):
    data = bytes(range(190, 254))
    file = tmp_path / "a.png"
    file.write_bytes(data)
    url = data_url(data)
    assert {read(each) for each in (url, url.rstrip("="), f"{url[:40]}\n{url[40:]}", url.replace("+", "%2B"))} == {data}
    refused = {str(file): "never read", file.as_uri(): "never read", "data:,a": "of the form", f"{url}é": "base64"}
    for source, message in (refused | {data_url(bytes(101)): "larger", bytes(101): "larger"}).items():
        with pytest.raises(ImageError, match=message):
            read(source)
