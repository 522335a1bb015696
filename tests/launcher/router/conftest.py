import asyncio
import inspect

import pytest

from tests.launcher.router.fakes import FakeClockLoop, Router, write_tokenizer


def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test of this folder on a fake clock."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    with asyncio.Runner(loop_factory=FakeClockLoop) as runner:
        runner.run(test(**arguments))
        assert runner.get_loop().callback_errors == []
    return True


@pytest.fixture
def router(tmp_path):
    return Router(write_tokenizer(tmp_path))
