import functools

import pytest


@pytest.fixture
def launch(launch):
    """Servers here are forked, unless a test says `forked=False`."""
    return functools.partial(launch, forked=True)
