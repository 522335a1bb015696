"""Questions to a child interpreter."""

import pytest

from launcher.errors import StartError
from launcher.preflight.ask_python import ChildInterpreter
from shard_proto.progress import Progress


def ask(script, timeout=60, **options):
    return ChildInterpreter(Progress(), timeout).ask("asking", "-S", "-c", script, **options)


def test_a_question_larger_than_a_pipe_reaches_a_child_that_is_slow_to_read_it():
    script = "import sys, time; time.sleep(0.3); print('noise'); print(len(sys.stdin.read()))"
    assert ask(script, question="x" * 1_000_000) == "1000000"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("raise SystemExit(3)", "asking exited with code 3"),
        ("import signal; signal.raise_signal(signal.SIGKILL)", "asking was killed by SIGKILL"),
    ],
)
def test_a_childs_failure_is_named(script, message):
    with pytest.raises(StartError, match=message):
        ask(script)


def test_a_child_that_hangs_may_work_later():
    with pytest.raises(StartError, match=r"asking did not finish in 0\.1 s") as raised:
        ask("import signal; signal.pause()", timeout=0.1)
    assert raised.value.exit_code == 75
