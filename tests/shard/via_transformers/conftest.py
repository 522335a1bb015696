import contextlib
import io

import pytest

from launcher.preflight.ask_python import ChildInterpreter
from shard.via_transformers.scripts import describe


@pytest.fixture(autouse=True)
def without_another_import_of_transformers(monkeypatch):
    """Answers in this process. tests/system/models/test_checkpoints.py asks a real child."""
    answers = {}

    def ask(self, doing, *arguments, question):
        if question not in answers:
            monkeypatch.setattr("sys.stdin", io.StringIO(question))
            with contextlib.redirect_stdout(io.StringIO()) as output:
                describe.main()
            answers[question] = output.getvalue().splitlines()[-1]
        return answers[question]

    monkeypatch.setattr(ChildInterpreter, "ask", ask)
