import functools

import pytest

from tests.support.families import tiny


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives a tiny checkpoint by its name in tests.support.families.tiny."""
    return functools.cache(lambda name: tiny.make(tmp_path_factory.mktemp("family"), name))
