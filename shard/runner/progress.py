"""Turns a step's work into progress that the supervisor can see."""

from shard_proto.progress import Progress


class ProgressReporter:
    """For a device whose work is done when a call returns."""

    layers_launched = 0  # how many layers have been put in the device's queue so far, if it has one

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def layer_done(self) -> None:
        """The model calls this when it has launched a layer. It never waits for the device."""
        self._progress.advance()

    def wait_for_layers(self, layers_launched: int) -> None:
        """Reports progress while the device works its way up to an earlier reading of `layers_launched`."""

    def wait(self) -> None:
        """Reports progress until the device has finished all its work."""
        self._progress.advance()
