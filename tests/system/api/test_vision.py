"""Images through real servers."""

import functools

import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from launcher.config.schema import ServerConfig
from launcher.router.requests.request import Chat
from launcher.router.requests.served_model import ServedModel
from tests.support import checkpoints, oracle
from tests.support.forkserver import WITH_TRANSFORMERS
from tests.support.local import preflight
from tests.support.streams import GATE, Stream, held_stream, release
from tests.support.vision import chat, data_url, file_of, openai_chat, picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_TILE = 512
WHAT_WORD = "What word is written here? Answer in a sentence."
GREEDY = {"temperature": 0, "logprobs": 0, "ignore_eos": True}


@pytest.fixture
def launch_seeing(launch):
    """Each shard with a tower would otherwise spend seconds on importing transformers."""
    return functools.partial(launch, forked=True, preload=WITH_TRANSFORMERS)


@pytest.mark.parametrize("name", ["internvl, large", "internlm2", "xcomposer"])
def test_two_ranks_match_the_judge(launch_seeing, seeing, name):
    model = seeing(name)
    settings = {"shards.tensor_parallel": 2, "shards.max_step_tokens": 13, **oracle.UNROUNDED}
    server = launch_seeing(settings, model=model.folder)
    for images in ([picture(100, 45)], [picture(33, 90), picture(20, 20)]):
        result = server.client.generate(chat(*images), max_tokens=8, **GREEDY)
        judged_prompt = model.check(images, result.token_ids, result.logprobs)
        assert server.client.tokenize(chat(*images)) == judged_prompt
    server.assert_untroubled()


def test_openai_parts_and_their_limits(launch_seeing, seeing):
    limits = {
        "server.max_images": 3,
        "server.max_image_pixels": 10_000,
        "server.max_image_queue_bytes": 20_000,
        "model.max_context": 300,
    }
    server = launch_seeing(limits, model=seeing("internvl").folder, fault=GATE)
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    wide = picture(64, 32)
    small = picture(9, 9)
    wide_url = data_url(file_of(wide))
    small_url = data_url(file_of(small))

    def ask(*urls, **options):
        messages = openai_chat(*urls)
        return sdk.chat.completions.create(model="tgi", messages=messages, max_tokens=5, temperature=0, **options)

    over_grpc = server.client.generate(chat(wide, small), max_tokens=5, temperature=0)
    assert ask(wide_url, small_url).choices[0].message.content == over_grpc.text

    for urls, message in [
        ([small_url] * 4, "hold 4 images; server.max_images is 3"),
        ([small_url, data_url(b"hello")], "image 2 is not one of JPEG"),
        ([data_url(file_of(picture(101, 100)))], "image 1 has 101 x 100 pixels"),
        ([data_url(file_of(picture(380, 26)))] * 2, "more than the context of 300 tokens"),
        ([f"{server.url}/a.png"], "server.image_hosts does not list"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(*urls)
    with pytest.raises(openai.BadRequestError, match="3 copies of these images"):
        ask(wide_url, n=3)

    stream = held_stream(server, chat(wide, small))
    with pytest.raises(openai.RateLimitError, match="max_image_queue_bytes"):
        ask(wide_url)
    release(server)
    assert stream.result().finish_reason == "length"

    assert server.post("/generate", inputs=f"![]({small_url})").status_code == 422
    server.assert_untroubled()


def test_a_text_model_refuses_an_image(sdk):
    messages = openai_chat(data_url(file_of(picture(9, 9))))
    with pytest.raises(openai.BadRequestError, match="tiny reads only text"):
        sdk.chat.completions.create(model="tiny", messages=messages)


def test_an_answer_about_an_image_is_the_same_across_a_kill(launch_seeing, seeing):
    model = seeing("smolvlm")
    server = launch_seeing(oracle.UNROUNDED, model=model.folder, fault=GATE)
    image = picture(100, 45)
    expected = server.client.generate(chat(image), max_tokens=12, **GREEDY)
    model.check([image], expected.token_ids, expected.logprobs)

    stream = held_stream(server, chat(image), max_tokens=12).wait_tokens(5)
    server.kill_shard()
    release(server)
    assert stream.result().tokens == expected.token_ids
    assert server.status()["replicas"][0]["restarts"] == 1


def written_word():
    image = Image.new("RGB", (800, 190), "white")
    ImageDraw.Draw(image).text((60, 30), "HARBOUR", "black", ImageFont.load_default(120))
    return image


def inputs_from_transformers(folder, image):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    image_processor = Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=64)
    text = f"<|im_start|>User:<image>{WHAT_WORD}<end_of_utterance>\nAssistant:"
    return processor(images=[image], text=text, return_tensors="pt")


def test_the_real_smolvlm_gets_the_tokens_and_tiles_that_transformers_gives_it():
    folder = checkpoints.download(SMOLVLM)
    image = written_word()
    expected = inputs_from_transformers(folder, image)

    plan = preflight(folder).plan
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": WHAT_WORD}]}
    prompt = ServedModel(plan).encode(Chat([message], images=[file_of(image)]), ServerConfig())
    assert prompt.tokens == expected["input_ids"][0].tolist()

    assert len(prompt.crops) == 5
    mean = torch.tensor(plan.model.vision.mean)
    std = torch.tensor(plan.model.vision.std)
    for crop, expected_pixels in zip(prompt.crops, expected["pixel_values"][0], strict=True):
        pixels = torch.frombuffer(crop.pixels, dtype=torch.uint8).view(crop.height, crop.width, 3)
        normalised = (pixels / 255 - mean) / std
        torch.testing.assert_close(normalised.permute(2, 0, 1), expected_pixels)


@pytest.fixture
def smolvlm_with_one_tile(tmp_path):
    """Its processor scales every image to one tile, since each takes the real tower seconds on a CPU."""
    published = checkpoints.download(SMOLVLM)
    for file in published.iterdir():
        (tmp_path / file.name).symlink_to(file)
    settings = tmp_path / "preprocessor_config.json"
    content = settings.read_bytes()
    settings.unlink()  # or the edit would go through the link, into the cache
    settings.write_bytes(content)
    checkpoints.edit_json(settings, size={"longest_edge": SMOLVLM_TILE})
    return tmp_path


@pytest.mark.long
def test_the_real_smolvlm_reads_a_word_as_transformers_does(launch_seeing, smolvlm_with_one_tile):
    folder = smolvlm_with_one_tile
    image = written_word()
    server = launch_seeing(oracle.UNROUNDED, model=folder)
    result = server.client.generate(chat(image, text=WHAT_WORD), max_tokens=12, **GREEDY)
    assert "harbour" in result.text.lower()
    assert Stream(server, [{"role": "user", "content": "Hi"}], max_tokens=2).result().finish_reason

    inputs = inputs_from_transformers(folder, image)
    prompt = inputs["input_ids"][0].tolist()
    assert server.client.tokenize(chat(image, text=WHAT_WORD)) == prompt
    judge = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.tensor([prompt + result.token_ids[:-1]])
    with torch.inference_mode():
        logits = judge(tokens, pixel_values=inputs["pixel_values"]).logits[0]
    oracle.assert_likeliest(logits[-len(result.token_ids) :], result.token_ids, result.logprobs)
