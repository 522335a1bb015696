import pytest

from launcher.router.intake.directory import Directory, check_is_a_model_for
from launcher.router.requests.errors import RequestError
from launcher.router.requests.key import ANYONE, Key
from shard_proto.v1.control_pb2 import Destination

DIRECTORY = Directory(
    [
        Destination(name="unread", names=["unread"], error="no such model"),
        Destination(name="chat", names=["chat"], adapters=["sql"], info={"task": "generate"}),
        Destination(name="embed", names=["embed"], info={"task": "embed"}),
        Destination(name="speech", names=["whisper"], url="http://127.0.0.1:9"),
    ]
)


@pytest.mark.parametrize(
    ("name", "task", "found"),
    [
        (None, "generate", "unread"),  # another model must not answer in its place
        (None, "embed", "embed"),
        ("tgi", None, "unread"),
        ("sql", "generate", "chat"),
        ("whisper", None, "speech"),
    ],
)
def test_a_request_finds_its_destination(name, task, found):
    assert DIRECTORY.find(name, ANYONE, task).name == found


@pytest.mark.parametrize(
    ("models", "task", "found"),
    [({"chat"}, "generate", "chat"), ({"embed", "whisper"}, None, "embed"), ({"whisper"}, None, "speech")],
)
def test_the_default_is_the_first_that_the_key_may_use(models, task, found):
    assert DIRECTORY.find(None, Key("team", frozenset(models)), task).name == found


@pytest.mark.parametrize(("models", "task"), [({"sql"}, "generate"), ({"chat"}, "embed"), (set(), None)])
def test_a_key_may_have_no_default(models, task):
    with pytest.raises(RequestError, match="key team has no default model"):
        DIRECTORY.find("tgi", Key("team", frozenset(models)), task)


@pytest.mark.parametrize(
    ("name", "task", "advice"),
    [("embed", "generate", "/v1/embeddings"), ("sql", "rerank", "/v1/chat/completions"), ("whisper", "embed", "HTTP")],
)
def test_a_request_for_the_wrong_task_is_told_the_right_route(name, task, advice):
    with pytest.raises(RequestError, match=advice):
        check_is_a_model_for(DIRECTORY.find(name, ANYONE, task), task)
