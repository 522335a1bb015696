"""launcher.pipeline, in the places where people call it."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import launcher
from tests.support import checkpoints
from tests.support.server import alive, free_port, wait_until
from tests.support.vision import QUESTION, file_of, picture

SMALL = {"device": "cpu", "threads": 1, "spares": 0}
ASKED = {"max_tokens": 5, "temperature": 0, "logprobs": 0, "ignore_eos": True}


def tree(pid):
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def test_from_a_thread_that_ends_and_inside_an_event_loop(tiny, caplog):
    async def notebook_cell():
        return launcher.pipeline(tiny, **SMALL)

    with ThreadPoolExecutor() as pool:
        pipe = pool.submit(asyncio.run, notebook_cell()).result()
    with pipe:
        result = pipe("Hi", **ASKED)
        assert result.completion_tokens == 5
        assert [each.text for each in pipe(["Hi", "Hi"], **ASKED)] == [result.text] * 2
        with pytest.raises(launcher.ClientError, match="image"):
            pipe(["Hi", (QUESTION, picture(70, 40))], **ASKED)

        status = pipe.status()
        for pid in (status["router_pid"], status["replicas"][0]["shards"][0]["pid"]):
            os.kill(pid, signal.SIGKILL)
        assert pipe("Hi", **ASKED).text == result.text
        assert "was killed by SIGKILL" in caplog.text
        started = tree(psutil.Process(status["launcher_pid"]).ppid())
    assert not any(map(psutil.pid_exists, started))
    with pytest.raises(ValueError, match="closed"):
        pipe("Hi")


@pytest.mark.long
def test_images_in_every_form_on_two_ranks(seeing, tmp_path, caplog):
    model = seeing("internlm2")
    image = picture(70, 40)
    path = tmp_path / "a photo.png"
    path.write_bytes(file_of(image))

    with launcher.pipeline(model.folder, tensor_parallel=2, dtype="float32", **SMALL) as pipe:
        result = pipe((QUESTION, image), **ASKED)
        model.check([image], result.token_ids, result.logprobs)
        forms = [path, str(path), path.read_bytes(), [image]]
        *same, text = pipe([(QUESTION, form) for form in forms] + ["Hi"], **ASKED)
        assert [each.text for each in same] == [result.text] * 4
        assert text.completion_tokens == 5
        with pytest.raises(launcher.ClientError, match="image 1 is not one of"):
            pipe(["Hi", (QUESTION, b"no image")], **ASKED)

        os.kill(pipe.status()["replicas"][0]["shards"][1]["pid"], signal.SIGKILL)
        assert pipe((QUESTION, image), **ASKED).text == result.text
        assert "rank 1 was killed by SIGKILL" in caplog.text


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"], ids=["exit", "killed beside a fork"])
def test_a_script_without_a_main_guard_leaves_nothing(tiny, tmp_path, ending):
    (script := tmp_path / "script.py").write_text(f"""
import os, sys
os.environ.update(http_proxy="http://127.0.0.1:{free_port()}", no_proxy="")
from launcher import pipeline
pipe = pipeline({str(tiny)!r}, **{SMALL})
if not os.fork():
    sys.exit()
os.wait()
print(pipe("Hi", max_tokens=2, ignore_eos=True).completion_tokens, pipe.status()["launcher_pid"], flush=True)
input()
if {bool(ending)} and not os.fork():
    sys.stdin.read()
    os._exit(0)
{ending}
""")
    with subprocess.Popen(
        [sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        tokens, pid = map(int, process.stdout.readline().split())
        started = tree(pid)
        print(file=process.stdin, flush=True)
        assert (tokens, process.wait(60)) == (2, -9 if ending else 0)
        wait_until(lambda: not any(map(alive, started)), "the server to end", timeout=10)


def test_start_problems_are_exceptions(tiny, tmp_path, monkeypatch):
    before = psutil.Process().children(recursive=True)
    for settings, message in [
        ({"tensor_paralel": 2}, "did you mean shards.tensor_parallel"),
        ({"host": "::"}, "private"),
        ({"dtype": 4}, "model.dtype"),
    ]:
        with pytest.raises(launcher.StartError, match=message):
            launcher.pipeline(tiny, **settings)
    broken = checkpoints.edit_tensors(checkpoints.copy(tiny, tmp_path), lambda tensors: dict(list(tensors.items())[1:]))
    with pytest.raises(launcher.StartError, match=r"lm_head\.weight is missing") as caught:
        launcher.pipeline(broken, **SMALL)
    assert caught.value.exit_code == 78

    (tmp_path / "fault.py").write_text("on_import('torch')(lambda: crash(signal.SIGSEGV))")
    monkeypatch.setenv("FAULT_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(checkpoints.__file__).with_name("site")), prepend=os.pathsep)
    with pytest.raises(launcher.StartError, match=r"(?s)killed by SIGSEGV.*fault\.py"):
        launcher.pipeline(tiny, max_restarts=0, **SMALL)
    assert set(psutil.Process().children(recursive=True)) <= set(before)
