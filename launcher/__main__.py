"""The `launcher` command's first lines."""

import os
import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"] and "--help" not in sys.argv:
        # Held until the supervisor can take them. Otherwise they would kill it or, as PID 1, be discarded.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
    # If a standard descriptor is closed, the next socket would take its number and receive the log.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    from launcher.cli import app

    app(prog_name="launcher")


if __name__ == "__main__":
    main()
