"""Recognises what a failed download or clone leaves in a file's place."""

from pathlib import Path

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.names import is_gguf

_SAMPLE_BYTES = 256


def describe_bad_download(path: Path) -> str | None:
    """The rest of a sentence that starts with the file's name, or None if the file does not look like one."""
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    if not start:
        return "is empty; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page (HTML or XML), probably a server's error message; download it again"
    if start.startswith(b"GGUF") and not is_gguf(path):
        return "is a GGUF file; give it a name that ends in .gguf"
    return None


def refuse_bad_download(path: Path) -> None:
    if problem := describe_bad_download(path):
        raise CheckpointError(f"{path} {problem}")
