"""An image that takes long to encode, beside other requests on a real server."""

import pytest

from tests.support import oracle
from tests.support.forkserver import WITH_TRANSFORMERS
from tests.support.streams import Stream
from tests.support.vision import chat, picture

# The tower goes on reporting blocks, as with a huge image, until the test lets it finish.
ENDLESS_IMAGE = """
@around("shard.vision.whole:WholeEncoder._compute")
def slow(compute, encoder, features, crop, block_done):
    (folder / "encoding").touch()
    while not triggered():
        time.sleep(0.01)
        block_done()
    return compute(encoder, features, crop, block_done)
"""


@pytest.mark.long
def test_text_streams_on_two_ranks_while_an_image_is_encoded(launch, with_whole_tower):
    model = with_whole_tower("qwen3_vl")
    settings = {"shards.tensor_parallel": 2, **oracle.UNROUNDED}
    server = launch(settings, model=model.folder, fault=ENDLESS_IMAGE, forked=True, preload=WITH_TRANSFORMERS)
    image = picture(100, 45)
    seeing = Stream(server, chat(image), max_tokens=6)
    server.wait((server.folder / "encoding").exists, "the tower to begin")

    assert len(Stream(server, "Once", max_tokens=20).wait_tokens(20).result().tokens) == 20
    assert not seeing.answer.tokens

    server.trigger()
    tokens = seeing.result().tokens
    server.trigger()
    again = server.client.generate(chat(image), max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
    model.check([image], again.token_ids, again.logprobs)
    assert tokens == again.token_ids
    server.assert_untroubled()
