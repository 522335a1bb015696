"""The `launcher` command's first lines."""

import io
import os
import signal
import sys

_LAST_STANDARD_DESCRIPTOR = 2


def main() -> None:
    if sys.argv[1:2] in (["run"], ["serve"]) and "--help" not in sys.argv:
        _hold_signals_for_the_supervisor()
    _fill_closed_standard_descriptors()
    _allow_any_text()
    from launcher.cli import app

    try:
        app(prog_name="launcher")
    finally:
        _flush_output()


def _hold_signals_for_the_supervisor() -> None:
    """Before its handlers are in place, these signals would kill it or, if it is PID 1, be discarded."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))


def _fill_closed_standard_descriptors() -> None:
    """Otherwise the next socket would take such a descriptor's number, and receive the log."""
    while True:
        descriptor = os.open(os.devnull, os.O_RDWR)
        if descriptor > _LAST_STANDARD_DESCRIPTOR:
            os.close(descriptor)
            return


def _allow_any_text() -> None:
    """A config is UTF-8, and may name a model or a file that the locale cannot spell."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _flush_output() -> None:
    """If its reader has left, as `head` does, Python would complain of that as it exits."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    main()
