"""LoRA adapters beside the base model, whose own steps replay graphs."""

import pytest

from tests.gpu.test_serving import TOLERANCES
from tests.support import oracle
from tests.support.formats import adapters


def test_two_adapters_and_the_base_model_in_one_batch(launch, model, tmp_path):
    pytest.importorskip("peft")
    folders = {name: adapters.make(model, tmp_path / name, rank, r=rank) for name, rank in (("one", 3), ("other", 16))}
    server = launch(adapters.setting(**folders))
    (prompt,) = oracle.random_prompts([300])
    adapters.assert_served(server, model, {None: None, **folders}, prompt, *TOLERANCES)
    oracle.assert_served(server, model, [prompt], 12, *TOLERANCES)
    assert not server.incidents()
