"""Gathers the problems of several steps, so that an operator learns of all of them at once."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from launcher.errors import StartError
from shard.checkpoint.errors import CheckpointError
from shard_proto.child import EXIT_CONFIG, EXIT_TEMPORARY

log = logging.getLogger(__name__)


class Problems:
    def __init__(self, *, records_bugs: bool = False) -> None:
        """With `records_bugs`, any exception is a problem, so that it does not end the checks of other models."""
        self._records_bugs = records_bugs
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
            self._add(error.problems, error.exit_code if isinstance(error, StartError) else EXIT_CONFIG)
        except Exception as error:
            if not self._records_bugs:
                raise
            log.exception("a model could not be checked")
            self._add([f"it could not be checked: {type(error).__name__}: {error}"], EXIT_TEMPORARY)

    def _add(self, problems: Iterable[str], exit_code: int) -> None:
        self.all += [problem for problem in problems if problem not in self.all]
        self.exit_code = max(self.exit_code, exit_code)
