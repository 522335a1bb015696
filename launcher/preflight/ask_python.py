"""Asks another Python process for what only torch or transformers knows, so that the launcher imports neither."""

import signal
import subprocess
import sys
import time
from contextlib import suppress

from launcher.errors import StartError
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import IDLE_TICK, Progress


class Helper:
    def __init__(self, progress: Progress, patience: float) -> None:
        self._progress, self._patience = progress, patience
        self._answers: dict[tuple[str, ...], str] = {}

    def ask(self, doing: str, *arguments: str, question: str = "") -> str:
        """The last line that the process prints."""
        if (key := (*arguments, question)) not in self._answers:
            self._answers[key] = self._run(doing, arguments, question)
        return self._answers[key]

    def _run(self, doing: str, arguments: tuple[str, ...], question: str | None) -> str:
        child = subprocess.Popen(
            [sys.executable, "-P", "-X", "faulthandler", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            self._progress.advance()  # the wait has a deadline of its own
            with suppress(subprocess.TimeoutExpired):
                question, unsent = None, question
                output = child.communicate(unsent, timeout=IDLE_TICK)[0]
                if code := child.returncode:
                    end = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                    raise StartError(f"{doing} {end}; its output is in the log above")
                return output.splitlines()[-1]
        raise StartError(f"{doing} did not finish in {self._patience:g} s", exit_code=EXIT_TEMPORARY)
