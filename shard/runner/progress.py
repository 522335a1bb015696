"""Turns a step's work into progress that the supervisor can see."""

from shard_proto.progress import Progress


class Pacer:
    """For a device whose work is done when a call returns."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def layer_done(self) -> None:
        self._progress.advance()

    def follow(self) -> None:
        """After a step's launches: keeps counting while the device works through them."""

    def wait(self) -> None:
        """Returns once the device has finished."""
        self._progress.advance()
