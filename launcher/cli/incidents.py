"""`launcher incidents`."""


def incidents() -> None:
    """Show the history of incidents."""
