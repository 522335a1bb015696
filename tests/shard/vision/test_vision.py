"""Vision-language models on one rank, from an image file to its tokens."""

import pytest

from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import RequestError
from launcher.router.requests.request import Chat
from launcher.router.requests.served_model import ServedModel
from tests.support.local import Local
from tests.support.vision import QUESTION, file_of, picture

SIZES = [(100, 45), (33, 90), (20, 20), (64, 64), (300, 11), (131, 130)]


def encode(local, *images, text=QUESTION):
    parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
    chat = Chat([{"role": "user", "content": parts if images else text}], images=[file_of(each) for each in images])
    return ServedModel(local.plan).encode(chat, ServerConfig())


@pytest.mark.parametrize("backend", ["cpu", pytest.param("sdpa", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["smolvlm", "internvl", "internvl, large", "internlm2", "qwen2", "llama", "xcomposer"])
def test_each_family_matches_its_judge(seeing, name, backend):
    model = seeing(name)
    local = Local(model.folder, {"shards.backend": backend, "shards.max_step_tokens": 50})
    albums = [[picture(*size)] for size in SIZES] + [[picture(200, 130), picture(50, 70, seed=1)]]
    prompts = [encode(local, *images) for images in albums]
    for images, prompt, output in zip(albums, prompts, local.generate(prompts, max_tokens=6), strict=True):
        assert model.check(images, output.tokens, output.logprobs) == prompt.tokens


@pytest.mark.parametrize("name", ["internvl", "xcomposer"])
def test_images_survive_preemption_and_the_cache_tells_them_apart(seeing, name):
    folder = seeing(name).folder
    plain = Local(folder, {"shards.prefix_cache_tokens": 0})
    tight = Local(folder, {"shards.cache_tokens": 256, "shards.max_step_tokens": 21})
    spotted = picture(64, 32)
    spotted.putpixel((63, 31), (0, 0, 0))
    prompts = [encode(plain, image) for image in (picture(64, 32), picture(64, 32, seed=1), spotted)]
    assert prompts[0].tokens == prompts[1].tokens == prompts[2].tokens
    expected = [plain.generate([prompt], max_tokens=90)[0] for prompt in prompts]
    assert len({tuple(output.logprobs) for output in expected}) == 3
    assert [tight.generate([prompt], max_tokens=90)[0] for prompt in prompts] == expected
    assert tight.generate(prompts[::-1], max_tokens=90) == expected[::-1]
    assert tight.totals["preemptions"]
    assert tight.totals["reused"]


def test_a_step_takes_one_new_tile_and_shows_progress_by_layer(seeing):
    local = Local(seeing("internvl").folder)
    calls = []
    encoder = local.runner.tower._encoder
    encode_crop = encoder.encode
    encoder.encode = lambda *arguments: calls.append(local.progress.step) or encode_crop(*arguments)
    prompts = [encode(local, picture(96, 64, seed), text="") for seed in range(3)]
    local.generate(prompts, max_tokens=1)
    assert len(calls) == len(set(calls)) == 21
    calls.clear()
    local.generate(prompts, max_tokens=1)  # the prefix cache ends inside each one's last tile, and the tower holds one
    assert len(calls) == len(set(calls)) == 2
    layers = []
    encode_crop(prompts[0].crops[0], lambda: layers.append(1))
    assert len(layers) == 3


def test_text_alone_works_with_a_template_that_takes_only_parts(seeing):
    local = Local(seeing("smolvlm").folder)
    assert ServedModel(local.plan).codec.decode(encode(local, text="Hi").tokens) == "user: Hiassistant:"
    with pytest.raises(RequestError, match="hold 1 images, but <image> 2 times"):
        encode(local, picture(9, 9), text="<image>")


def test_int8_leaves_the_tower_and_the_adapters_alone(seeing):
    folder = seeing("xcomposer").folder
    exact, rounded = (Local(folder, {"model.quantize": each}) for each in ("none", "int8"))
    outputs = [each.generate([encode(each, picture(40, 40))], max_tokens=1)[0] for each in (exact, rounded)]
    assert 0 < abs(outputs[0].logprobs[0] - outputs[1].logprobs[0]) < 0.2
