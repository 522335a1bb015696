"""Gathers the problems of several steps, so that an operator learns of all of them at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from launcher.errors import StartError
from shard.checkpoint.errors import CheckpointError
from shard_proto.child import EXIT_CONFIG


class Problems:
    def __init__(self) -> None:
        self.all: list[str] = []
        self.exit_code = 0

    def __bool__(self) -> bool:
        return bool(self.all)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records a step's problems, so that the steps that do not depend on it still run."""
        try:
            yield
        except (StartError, CheckpointError) as error:
            self.all += [problem for problem in error.problems if problem not in self.all]
            exit_code = error.exit_code if isinstance(error, StartError) else EXIT_CONFIG
            self.exit_code = max(self.exit_code, exit_code)
