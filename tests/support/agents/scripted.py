"""A real server whose model says what a test tells it to, as far as the request's grammar allows that."""

import json
import os
from contextlib import contextmanager

from tests.support import checkpoints
from tests.support.agents.dialects import FAMILIES, answer_text, speaker
from tests.support.checkpoints import EOS

DIES_ON_REQUEST = """
@around("shard.engine.engine:Engine.step")
def die(step, engine):
    if (folder / "die").exists():
        after_tokens = int((folder / "die").read_text())
        if any(each.generated_count >= after_tokens for each in engine.scheduler.running) and triggered("die"):
            crash(signal.SIGKILL)
    return step(engine)
"""
_FOLLOWS_A_SCRIPT = """
@around("shard.sampling.state:SamplingState.__init__")
def choose_script(initialize, state, sampling, tokens, prompt_length):
    import json

    initialize(state, sampling, tokens, prompt_length)
    prompt = "".join(map(chr, tokens[:prompt_length]))
    scripts = json.loads((folder / "scripts").read_text()) if (folder / "scripts").exists() else []
    state.script = next((script for cue, script in scripts if "".join(map(chr, cue)) in prompt), [])

@around("shard.sampling.sampler:Sampler.sample")
def follow_script(sample, sampler, logits, rows):
    for index, row in enumerate(rows):
        if row.position < len(row.state.script):
            logits[index, row.state.script[row.position]] += 1000
    return sample(sampler, logits, rows)
"""
FAULT = _FOLLOWS_A_SCRIPT + DIES_ON_REQUEST
SETTINGS = {"model.served_name": "tiny", "model.reasoning": "separate", "supervisor.max_restarts": 1000}


def checkpoint(folder, name):
    """A tiny model with that family's template and markers."""
    checkpoints.make(folder, "llama", vocab_size=1056)
    speaker(name).tokenizer.save(str(folder / "tokenizer.json"))
    checkpoints.edit_json(folder / "tokenizer_config.json", chat_template=FAMILIES[name].template)
    return folder


def _write(path, text):
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


class Script:
    def __init__(self, server, name):
        self._server = server
        self._name = name
        self.speaker = speaker(name)

    def say(self, text):
        """Returns the tokens of every answer from now on."""
        return self.say_on_cues({"": text})[0]

    def say_on_cues(self, texts):
        """Each answer is the text for the first cue that its prompt holds."""
        scripts = [(self.speaker.tokens(cue), [*self.speaker.tokens(text), EOS]) for cue, text in texts.items()]
        _write(self._server.folder / "scripts", json.dumps(scripts))
        return [tokens for _, tokens in scripts]

    def message(self, content="", calls=(), reasoning=""):
        return answer_text(FAMILIES[self._name], content, calls, reasoning)


@contextmanager
def shard_dying(server, after_tokens):
    """The shard is killed once, when an answer has that many tokens."""
    restarts = server.status()["replicas"][0]["restarts"]
    _write(server.folder / "die", str(after_tokens))
    yield
    assert not (server.folder / "die").exists(), "no answer was that long"
    server.wait_restarts(restarts + 1)
