"""Asks another Python process for what only torch or transformers knows, so that the launcher imports neither."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from launcher.errors import StartError
from launcher.snapshot_runner import RUNNER_VARIABLE
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import IDLE_TICK, Progress


class ChildInterpreter:
    """Runs a fresh Python process for each question that it has not been asked before."""

    def __init__(self, progress: Progress, timeout: float) -> None:
        self._progress = progress
        self._timeout = timeout
        self._answers: dict[tuple[str, ...], str] = {}

    def ask(self, doing: str, *arguments: str, question: str = "") -> str:
        """Runs `python ARGUMENTS` with `question` as its input, and returns the last line that it prints.

        `doing` is the subject of an error message, such as "importing torch".
        """
        key = (*arguments, question)
        if key not in self._answers:
            self._answers[key] = self._run(doing, arguments, question)
        return self._answers[key]

    def ask_module(self, doing: str, module: str, question: str) -> str:
        """Runs one of our own modules, in the version that this process runs."""
        return self.ask(doing, os.environ.get(RUNNER_VARIABLE, "-m"), module, question=question)

    def _run(self, doing: str, arguments: tuple[str, ...], question: str) -> str:
        command = [sys.executable, "-P", "-X", "faulthandler", *arguments]
        # The question is a file in memory, because after a timeout communicate() does not go on filling a pipe.
        with open(os.memfd_create("question"), "w+", encoding="utf-8") as question_file:
            question_file.write(question)
            question_file.seek(0)
            child = subprocess.Popen(command, stdin=question_file, stdout=subprocess.PIPE, text=True)
        output = self._wait_for_output(child)
        if output is None:
            child.kill()
            raise StartError(f"{doing} did not finish in {self._timeout:g} s", exit_code=EXIT_TEMPORARY)
        if child.returncode != 0:
            raise StartError(f"{doing} {_describe_exit(child.returncode)}; its output is in the log above")
        return output.splitlines()[-1]

    def _wait_for_output(self, child: subprocess.Popen[str]) -> str | None:
        """Returns None if the child has not ended in time."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            self._progress.advance()  # This wait has a deadline of its own, so it is no stall.
            with suppress(subprocess.TimeoutExpired):
                output, _ = child.communicate(timeout=IDLE_TICK)
                return output
        return None


def _describe_exit(returncode: int) -> str:
    if returncode < 0:
        return f"was killed by {signal.Signals(-returncode).name}"
    return f"exited with code {returncode}"
