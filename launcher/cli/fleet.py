"""`launcher drain`, `resume`, `restart` and `reload`."""


def drain() -> None:
    """Take one replica out of service."""


def resume() -> None:
    """Put a drained replica back into service."""


def restart() -> None:
    """Restart one replica."""


def reload() -> None:
    """Read the config again."""
