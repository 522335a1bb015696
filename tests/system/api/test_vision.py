"""Images through real servers."""

import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from tests.support import checkpoints, oracle
from tests.support.streams import GATE, Stream, held_stream, release
from tests.support.vision import chat, data_url, file_of, openai_chat, picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = {"temperature": 0, "logprobs": 0, "ignore_eos": True}


@pytest.mark.parametrize("name", ["internvl, large", "internlm2", "xcomposer"])
def test_two_ranks_match_the_judge(launch, seeing, name):
    model = seeing(name)
    server = launch({"shards.tensor_parallel": 2, "shards.max_step_tokens": 13}, model=model.folder)
    for images in ([picture(100, 45)], [picture(33, 90), picture(20, 20)]):
        result = server.client.generate(chat(*images), max_tokens=8, **GREEDY)
        assert model.check(images, result.token_ids, result.logprobs) == server.client.tokenize(chat(*images))
    server.assert_untroubled()


def test_openai_parts_and_their_limits(launch, seeing):
    limits = {"server.max_images": 3, "server.max_image_pixels": 10_000, "server.max_image_queue_bytes": 20_000}
    server = launch({**limits, "model.max_context": 300}, model=seeing("internvl").folder, fault=GATE)
    sdk, images = (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0),
        [picture(64, 32), picture(9, 9)],
    )
    wide, small = (data_url(file_of(image)) for image in images)

    def ask(*urls, **options):
        return sdk.chat.completions.create(
            model="tgi", messages=openai_chat(*urls), max_tokens=5, temperature=0, **options
        )

    assert (
        ask(wide, small).choices[0].message.content
        == server.client.generate(chat(*images), max_tokens=5, temperature=0).text
    )
    for urls, message in [
        ([small] * 4, "hold 4 images; server.max_images is 3"),
        ([small, data_url(b"hello")], "image 2 is not one of JPEG"),
        ([data_url(file_of(picture(101, 100)))], "image 1 has 101 x 100 pixels"),
        ([data_url(file_of(picture(380, 26)))] * 2, "more than the context of 300 tokens"),
        ([f"{server.url}/a.png"], "server.image_hosts does not list"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(*urls)
    with pytest.raises(openai.BadRequestError, match="3 copies of these images"):
        ask(wide, n=3)
    stream = held_stream(server, chat(*images))
    with pytest.raises(openai.RateLimitError, match="max_image_queue_bytes"):
        ask(wide)
    release(server)
    assert stream.result().finish_reason == "length"
    assert server.post("/generate", inputs=f"![]({small})").status_code == 422
    server.assert_untroubled()


def test_a_text_model_refuses_an_image(sdk):
    with pytest.raises(openai.BadRequestError, match="tiny reads only text"):
        sdk.chat.completions.create(model="tiny", messages=openai_chat(data_url(file_of(picture(9, 9)))))


def test_the_real_smolvlm_reads_a_word_as_transformers_does_even_across_a_kill(launch):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    folder, question = checkpoints.download(SMOLVLM), "What word is written here? Answer in a sentence."
    image = Image.new("RGB", (800, 190), "white")
    ImageDraw.Draw(image).text((60, 30), "HARBOUR", "black", ImageFont.load_default(120))
    server = launch({"shards.threads": None}, model=folder, fault=GATE)
    result = server.client.generate(chat(image, text=question), max_tokens=12, **GREEDY)
    assert "harbour" in result.text.lower()

    stream = held_stream(server, chat(image, text=question), max_tokens=12).wait_tokens(5)
    server.kill_shard()
    release(server)
    assert (stream.result().tokens, server.status()["replicas"][0]["restarts"]) == (result.token_ids, 1)
    assert Stream(server, [{"role": "user", "content": "Hi"}], max_tokens=2).result().finish_reason

    parts = Idefics3ImageProcessorPil.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    inputs = transformers.Idefics3Processor(*parts, image_seq_len=64)(
        images=[image], text=f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:", return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    assert server.client.tokenize(chat(image, text=question)) == prompt
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + result.token_ids[:-1]]), pixel_values=inputs["pixel_values"]).logits
    oracle.assert_likeliest(logits[0, -12:], result.token_ids, result.logprobs)
