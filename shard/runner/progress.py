"""Turns a step's work into progress that the supervisor can see."""

from shard_proto.progress import Progress


class ProgressReporter:
    """For a device whose work is done when a call returns."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def layer_done(self) -> None:
        """The model calls this when it has launched a layer. It never waits until the device is idle."""
        self._progress.advance()

    def mark(self) -> int:
        """Names all the work that has been launched so far."""
        self._progress.advance()
        return 0

    def has_finished(self, mark: int) -> bool:
        """Reports what the device has done meanwhile, and does not wait."""
        return True

    def wait_for(self, mark: int) -> None:
        """Reports progress until the device has finished that work. It does not wait for anything launched later."""

    def wait(self) -> None:
        self.wait_for(self.mark())
