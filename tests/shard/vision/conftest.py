import pytest

from tests.support.families import towers


@pytest.fixture(autouse=True)
def _quick_preflight(monkeypatch):
    towers.answer_in_this_process(monkeypatch)
