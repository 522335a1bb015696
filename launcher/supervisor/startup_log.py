"""Shows how each starting child is getting on: as bars on a terminal, and as lines in any other log."""

from collections.abc import Sequence
from typing import NamedTuple

from launcher.logs.console import Activity
from launcher.logs.sink import Sink
from launcher.supervisor.processes.child import Child
from shard_proto.progress import Phase

_REPEAT_LINE_AFTER = 5.0
_REDRAW_AFTER = 0.1
_QUIET_PHASES = (Phase.STARTING, Phase.WAITING, Phase.SERVING)


class _Logged(NamedTuple):
    phase: Phase
    time: float


class StartupLog:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._logged: dict[Child, _Logged] = {}  # the last line about each child that is still starting
        self._drawn_at: float | None = None  # None while no bar is shown

    def show(self, children: Sequence[Child], now: float) -> None:
        starting = [child for child in children if child.phase not in _QUIET_PHASES]
        if self._sink.animated:
            self._draw_bars(starting, now)
        else:
            self._write_lines(starting, now)

    def _write_lines(self, starting: list[Child], now: float) -> None:
        self._logged = {child: logged for child, logged in self._logged.items() if child in starting}
        for child in starting:
            last = self._logged.get(child)
            if last is None or last.phase != child.phase or now - last.time >= _REPEAT_LINE_AFTER:
                self._logged[child] = _Logged(child.phase, now)
                _log_phase(child, now - child.phase_began)

    def _draw_bars(self, starting: list[Child], now: float) -> None:
        if not starting:
            if self._drawn_at is not None:
                self._sink.show([])
                self._drawn_at = None
        elif self._drawn_at is None or now - self._drawn_at >= _REDRAW_AFTER:
            self._sink.show([_activity(child, now) for child in starting])
            self._drawn_at = now


def _activity(child: Child, now: float) -> Activity:
    return Activity(child.name, child.phase.label, now - child.phase_began, child.progress.done, child.progress.total)


def _log_phase(child: Child, seconds: float) -> None:
    done = child.progress.done
    total = child.progress.total
    fields = {}
    if total:
        fields = {"bytes": done, "total_bytes": total}
        if seconds:
            fields["bytes_per_second"] = int(done / seconds)
    child.log.info(child.phase.label, **fields)
