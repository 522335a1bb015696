"""Writes the history from a thread of its own, so that a full disk or a hung mount costs nothing else."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import structlog

from launcher.errors import StartError
from launcher.history import files, runs
from launcher.history.format import Json, Run
from launcher.history.location import NOWHERE, Location, LooseSettings, NoFolder, locate
from launcher.history.reader import read_history
from launcher.history.runs import Mark, UncleanExit
from launcher.history.store import Entry, Store

_RENEW_EVERY = 10.0
_RETRY_EVERY = 1.0
_HUNG_AFTER = 10.0
_EXIT_WAITS = 3.0
_MOST_WAITING = 200  # incidents, while they cannot be stored
_MOST_MARKS_OF_OTHERS = 16


@contextmanager
def recording(state_dir: str | None, http_port: int | None, models: Sequence[str]) -> Iterator["Recorder"]:
    """The block is one run. An exception that ends it is the run's last incident."""
    recorder = Recorder(state_dir, runs.this_run(http_port, models))
    try:
        yield recorder
    except Exception as error:
        recorder.add(runs.last_incident(error))
        raise
    finally:
        recorder.close()


def record_refused_config(error: StartError, settings: LooseSettings) -> None:
    """For a start that ends before it has a config."""
    with suppress(StartError), recording(settings.state_dir, settings.http_port, []):
        raise error


class Recorder:
    """`add` and `observe` never wait, and `close` only briefly."""

    def __init__(self, state_dir: str | None, run: Run) -> None:
        self.run = run
        self.stored: list[Entry] = []  # this server's history; the thread replaces the list, and never changes it
        self._state_dir = state_dir
        self._log = structlog.get_logger()
        self._folder = state_dir or "the state folder"  # for messages; the thread finds out more
        self._waiting: deque[Json] = deque()  # only the thread removes one, and only once it is stored
        self._dropped = 0
        self._wake = threading.Event()
        self._is_closing = False
        self._is_failing = False  # whether the last thing said was that nothing is being stored
        self._told: set[str] = set()  # the runs whose unclean exits have been logged

        # The thread counts its steps, and has None here while it rests. `observe` notes since when it sees one value.
        self._step: int | None = 0
        self._steps = 0
        self._seen_step: int | None = None
        self._seen_since = 0.0
        self._is_hung = False

        self._thread = threading.Thread(target=self._work, name="history", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:  # there is a limit on threads
            self._warn(str(error))

    def add(self, incident: Json) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            del self._waiting[_MOST_WAITING // 2]  # the first tell how the trouble began, and the last how it ended
            self._dropped += 1
        self._waiting.append(incident)
        self._wake.set()

    def observe(self, now: float) -> None:
        """For each turn of the supervisor's loop. A thread that hangs cannot say so itself."""
        step = self._step
        if step is None or step != self._seen_step:
            self._seen_step = step
            self._seen_since = now
        self._is_hung = now - self._seen_since > _HUNG_AFTER
        if self._is_hung:
            self._warn(f"{self._folder} has not answered for {_HUNG_AFTER:g} s")

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        if self._thread.is_alive() and not self._is_hung:
            self._thread.join(_EXIT_WAITS)
        if self._thread.is_alive():
            self._warn(f"{self._folder} does not answer")

    def _warn(self, reason: str) -> None:
        if not self._is_failing:
            self._is_failing = True
            self._log.warning(
                "incidents cannot be stored, so they will not outlive this launcher; mend the folder, or set "
                "supervisor.state_dir to another",
                reason=reason,
            )

    # All that follows runs in the thread.

    def _work(self) -> None:
        try:
            location = locate(self._state_dir)
        except NoFolder as error:
            if self._state_dir != NOWHERE:
                self._warn(str(error))
        else:
            self._folder = str(location.folder)
            self._keep(location)
        finally:
            self._step = None

    def _keep(self, location: Location) -> None:
        store = Store(location.folder)
        mark = Mark(location.folder, self.run)
        has_looked_back = False
        while True:
            self._wake.clear()
            is_last_round = self._is_closing
            try:
                if not has_looked_back:
                    self._look_back(location, store)
                    has_looked_back = True
                self._catch_up(store, mark, is_last_round=is_last_round)
            except OSError as error:
                self._warn(f"cannot write to {location.folder}: {error.strerror}")
            if is_last_round:
                with suppress(OSError):
                    mark.remove()
                return
            self._read_back(location, store)
            self._step = None
            self._wake.wait(_RETRY_EVERY if self._is_failing else _RENEW_EVERY)
            self._advance()

    def _catch_up(self, store: Store, mark: Mark, *, is_last_round: bool) -> None:
        if not is_last_round and mark.renew() and not self._is_failing:
            self._log.warning("the history of incidents was removed; it begins again", folder=self._folder)
        while self._waiting:
            store.add(self.run.id, self.run, self._waiting[0])
            self._waiting.popleft()
            self._advance()
        if self._is_failing and not is_last_round:
            self._is_failing = False
            self._log.info("incidents are being stored again", folder=self._folder, lost=self._dropped)
            self._dropped = 0

    def _read_back(self, location: Location, store: Store) -> None:
        with suppress(OSError):  # writing has then failed too
            entries = read_history(store)
            if location.is_shared:
                entries = [entry for entry in entries if entry.http_port == self.run.http_port]
            if entries != self.stored:
                self.stored = entries

    def _look_back(self, location: Location, store: Store) -> None:
        """Tells of what earlier runs have left, and clears it away."""
        files.remove_abandoned_partial_files(location.folder)
        exits = self._exits_to_tell(location)
        try:
            store.refresh()
            for each in exits:
                self._advance()
                if not any(entry.is_unclean_exit_of(each.run) for entry in store.entries):
                    store.add(self.run.id, each.run, each.incident)
                with suppress(FileNotFoundError):  # of launchers that start together, the one that removes it tells
                    each.mark.unlink()
                    self._tell(each)
        except OSError:
            for each in self._exits_to_tell(location):
                self._tell(each)
            raise
        for remark in store.remarks:
            self._log.warning(remark)

    def _exits_to_tell(self, location: Location) -> list[UncleanExit]:
        """Another server's is left for that server's own start, unless too many are waiting for one."""
        exits = runs.unclean_exits(location.folder)
        if not location.is_shared:
            return exits
        of_others = [each for each in exits if not self._may_be_this_server(each.run)]
        left = of_others[-_MOST_MARKS_OF_OTHERS:]
        return [each for each in exits if each not in left]

    def _may_be_this_server(self, run: Run) -> bool:
        return run.http_port == self.run.http_port or run.models == self.run.models

    def _tell(self, ending: UncleanExit) -> None:
        if ending.run.id in self._told:
            return
        self._told.add(ending.run.id)
        self._log.warning(
            ending.incident["summary"].replace("the launcher", "the last run", 1),
            its_pid=ending.run.pid,
            its_http_port=ending.run.http_port,
            advice=ending.incident["advice"],
        )

    def _advance(self) -> None:
        self._steps += 1
        self._step = self._steps
