import atexit
import contextlib
import functools
import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before torch is imported. Its threads would otherwise spin while another lane has their core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
pytest.register_assert_rewrite("tests.support")

from tests.support import checkpoints  # noqa: E402
from tests.support.server import Server  # noqa: E402

_TESTS = Path(__file__).parent

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("LAUNCHER_")]:
    del os.environ[name]

# No launcher that a test starts, by whatever means, may write to the history of the user who runs the tests.
os.environ.pop("STATE_DIRECTORY", None)
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="state-of-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)

# A shell's background job ignores SIGINT. The commands under test would inherit that, and never see a Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=30, help="faults to inject in the chaos test, over all its runs")
    parser.addoption("--chaos-seed", type=int, default=1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes a million objects that live for good. The collector need not scan them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _lane(path):
    """`make test` runs three lanes at a time. Tests of servers mostly wait, so three fill two cores."""
    if path.is_relative_to(_TESTS / "system/supervision"):
        return "timed"  # these have short stall timeouts
    if path.is_relative_to(_TESTS / "system") or path.is_relative_to(_TESTS / "surface"):
        return "servers"
    if any(path.is_relative_to(_TESTS / "shard" / folder) for folder in ("models", "via_transformers", "vision")):
        return "last"  # for the process that finishes its own lane first
    return "in-process"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _lane(item.path) == "last")
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_lane(item.path)))


@pytest.fixture(autouse=True)
def _give_way_to_the_timed_lane(request):
    if "PYTEST_XDIST_WORKER" in os.environ and _lane(request.path) != "timed":
        os.setpriority(os.PRIO_PROCESS, 0, max(10, os.nice(0)))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Llama whose weights are all random."""
    return checkpoints.make(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def seeing(tiny, tmp_path_factory):
    """Gives a tiny vision-language model by name."""
    from tests.support import vision
    from tests.support.families import xcomposer

    makers = {
        "smolvlm": vision.smolvlm,
        "internvl": vision.internvl,
        "internvl, large": functools.partial(vision.internvl, large=True),
        "xcomposer": functools.partial(xcomposer.XComposer, llama=tiny),
        **{name: functools.partial(vision.published_internvl, inside=name) for name in ("internlm2", "qwen2", "llama")},
    }
    return functools.cache(lambda name: makers[name](tmp_path_factory.mktemp("seeing")))


@pytest.fixture(scope="session")
def with_whole_tower(tmp_path_factory):
    """Gives a tiny model by its name in tests.support.families.towers."""
    from tests.support.families import towers

    return functools.cache(lambda name: towers.make(tmp_path_factory.mktemp("whole tower"), name))


@pytest.fixture(scope="session")
def smol():
    return checkpoints.download(checkpoints.SMOL)


@pytest.fixture(scope="session")
def first_layers(smol, tmp_path_factory):
    """The real model cut short. Its shapes and weights are real, and it needs a tenth of the arithmetic."""
    return checkpoints.first_layers(smol, tmp_path_factory.mktemp("first layers"), count=2)


@pytest.fixture(scope="session", params=["first_layers", pytest.param("smol", marks=pytest.mark.long)])
def real_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[100, pytest.param(300, marks=pytest.mark.long)])
def examples(request):
    """How many examples a property test tries."""
    return request.param


@pytest.fixture
def launch(tiny, tmp_path_factory):
    """Starts real servers, on the tiny model unless told otherwise, and checks that they leave nothing behind."""

    def start(settings=None, *, model=tiny, wait=True, **options):
        server = Server(model, tmp_path_factory.mktemp("server"), settings, **options)
        servers.enter_context(server)
        return server.wait_ready() if wait else server

    with contextlib.ExitStack() as servers:
        yield start
