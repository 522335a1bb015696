"""Who has sent a request, and what they may do."""

from typing import NamedTuple


class Key(NamedTuple):
    """It holds no secret, so it can be logged and journaled."""

    name: str | None = None  # None where the server has no keys
    models: frozenset[str] | None = None  # the names that its requests may give; with None, any
    priority: int | None = None  # of its requests, unless they ask for a later one; with None, they choose freely
    max_requests: int | None = None
    is_admin: bool = False

    @property
    def log_fields(self) -> dict[str, str]:
        return {"key": self.name} if self.name else {}

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models

    def priority_for(self, asked: int | None) -> int:
        """Lower goes first."""
        if self.priority is None:
            return asked or 0
        return self.priority if asked is None else max(asked, self.priority)


ANYONE = Key()
"""Every client of a server that has no keys."""

NOBODY = Key(models=frozenset())
"""A client that has not shown a key, on a route that needs none."""
