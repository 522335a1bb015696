"""The official clients finish a tool loop in each syntax, streamed and not, and through a kill in mid-call."""

import pytest

from tests.support.agents import scripted
from tests.support.agents.dialects import FAMILIES
from tests.support.agents.tool_loops import OFFICIAL_LOOPS, SCRIPTED, check_forced, follow_the_script

_QUICK = ("qwen_xml", "gemma_4", "harmony")


@pytest.mark.parametrize(
    "name", [each if each in _QUICK else pytest.param(each, marks=pytest.mark.long) for each in FAMILIES]
)
def test_a_model_that_reasons_and_calls_in_its_own_syntax(launch, tmp_path, name):
    server = launch(scripted.SETTINGS, model=scripted.checkpoint(tmp_path, name), fault=scripted.FAULT, forked=True)
    middle_of_a_call = follow_the_script(scripted.Script(server, name))
    for loop in OFFICIAL_LOOPS:
        for stream in (False, True):
            assert loop(server.url, "tiny", stream=stream, forced=False) == SCRIPTED
    loop = OFFICIAL_LOOPS[list(FAMILIES).index(name) % len(OFFICIAL_LOOPS)]
    with scripted.shard_dying(server, middle_of_a_call):
        assert loop(server.url, "tiny", stream=True, forced=False) == SCRIPTED


@pytest.mark.long
@pytest.mark.parametrize("loop", OFFICIAL_LOOPS)
def test_a_real_model(launch, smol, loop):
    server = launch(scripted.SETTINGS, model=smol, fault=scripted.DIES_ON_REQUEST, forked=True)
    whole = loop(server.url, "tiny", stream=False, forced=True)
    check_forced(whole)
    for stream in (True, False):
        with scripted.shard_dying(server, after_tokens=18):
            assert loop(server.url, "tiny", stream=stream, forced=True) == whole
