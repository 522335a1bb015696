import pytest

from tests.support.formats import adapters


@pytest.fixture(scope="session")
def pair(tiny, tmp_path_factory):
    """Two adapters of the tiny model, which differ in their ranks and their modules."""
    some = {"r": 7, "target_modules": ["v_proj", "q_proj", "up_proj"]}
    return {
        "one": adapters.make(tiny, tmp_path_factory.mktemp("one")),
        "other": adapters.make(tiny, tmp_path_factory.mktemp("other"), seed=2, **some),
    }
