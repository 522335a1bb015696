"""Vision-language models of which a part is quantised."""

import json

import pytest

from tests.shard.vision.test_vision import encode
from tests.support import checkpoints
from tests.support.formats import quantised
from tests.support.local import Local, preflight
from tests.support.vision import picture

WRITER = quantised.WRITERS["ct fp8 by channel"]


@pytest.mark.parametrize("name", ["smolvlm", "internvl"])
def test_the_decoder_may_be_quantised_with_its_settings_in_text_config(seeing, tmp_path, name):
    folder, twin = quantised.write(seeing(name).folder, tmp_path, WRITER, r"(text|language)_model\..*_proj|lm_head")
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    text_config["quantization_config"] = quantised.take_settings(folder)
    checkpoints.edit_json(folder / "config.json", text_config=text_config)

    packed, plain = (Local(each, {"model.dtype": "float32"}) for each in (folder, twin))
    assert any("FP8 by row" in note for note in packed.plan.notes)
    output, expected = (each.generate([encode(each, picture(64, 40))])[0] for each in (packed, plain))
    assert output.tokens == expected.tokens
    assert output.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_a_quantised_tower_is_refused_as_such(seeing, tmp_path):
    folder, _ = quantised.write(seeing("smolvlm").folder, tmp_path, WRITER, r"_proj$")
    (problem,) = preflight(folder).problems
    assert "model.vision_model.encoder.layers.0.self_attn." in problem
    assert "is quantised, but only the decoder of a vision model may be" in problem
