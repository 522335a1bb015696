"""Real servers for the families whose towers come whole from transformers."""

import openai
import pytest

from tests.support import oracle
from tests.support.forkserver import WITH_TRANSFORMERS
from tests.support.streams import GATE, assert_answers, release
from tests.support.vision import QUESTION, chat, data_url, file_of, openai_chat, picture

pytestmark = pytest.mark.long  # one has a child import transformers, and the other is an ordinary start

NO_EXTRA = 'sys.modules["transformers"] = sys.modules["PIL"] = None'


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_a_sampled_answer_about_two_images_is_the_same_across_a_kill(launch, with_whole_tower):
    model = with_whole_tower("qwen3_vl")
    settings = {"shards.tensor_parallel": 2, "shards.max_step_tokens": 13, **oracle.UNROUNDED}
    server = launch(settings, model=model.folder, fault=GATE, forked=True, preload=WITH_TRANSFORMERS)
    images = [picture(100, 45), picture(33, 90, seed=1)]
    greedy = server.client.generate(chat(*images), max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)
    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": QUESTION}]
    assert model.check(images, greedy.token_ids, greedy.logprobs, parts) == server.client.tokenize(chat(*images))

    sdk = client_of(server)
    messages = openai_chat(*(data_url(file_of(image)) for image in images))
    asked = {"model": "tgi", "messages": messages, "max_tokens": 20, "seed": 3, "logprobs": True}
    asked |= {"temperature": 1, "extra_body": {"ignore_eos": True}}
    expected = [each.token for each in sdk.chat.completions.create(**asked).choices[0].logprobs.content]

    server.trigger("closed")
    tokens = []
    for chunk in sdk.chat.completions.create(**asked, stream=True):
        logprobs = chunk.choices[0].logprobs
        if logprobs and logprobs.content:
            if not tokens:
                server.kill_shard()
                release(server)
            tokens += [each.token for each in logprobs.content]
    assert tokens == expected
    assert server.status()["replicas"][0]["restarts"] == 1

    with pytest.raises(openai.BadRequestError, match="image 1 has 900 x 2 pixels"):
        sdk.chat.completions.create(model="tgi", messages=openai_chat(data_url(file_of(picture(900, 2)))))


def test_text_is_served_without_the_extra(launch, with_whole_tower):
    server = launch(model=with_whole_tower("gemma3").folder, fault=NO_EXTRA, forked=False)
    assert_answers(server)
    assert "serves only text, because images need the extra `vision`" in server.log_path.read_text()
    with pytest.raises(openai.BadRequestError, match="reads only text, because images need the extra"):
        client_of(server).chat.completions.create(model="tgi", messages=openai_chat(data_url(file_of(picture(9, 9)))))
    server.assert_untroubled()
