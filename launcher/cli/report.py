"""`launcher report`."""


def report() -> None:
    """Write one file for a bug report."""
