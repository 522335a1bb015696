"""The real preflight, model and engine, inside the test's process."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass, field

import torch

from launcher.config import load_config
from launcher.preflight.main import check
from launcher.router.requests.request import Encoded
from shard.engine.sequence import SequenceState
from shard.models.mapped_files import WeightFiles
from shard.startup import build_engine, start
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Assignment, PlannedModel, Setup
from shard_proto.v1.engine_pb2 import Sampling, Submit

_RUN = tempfile.TemporaryDirectory()


def config(model, settings=None, file=None):
    values = {"model.id": str(model), **(settings or {})}
    return load_config(file, [(name, value, "test") for name, value in values.items()], {})


def preflight(model, settings=None, hardware=None, file=None, retired_gpus=None):
    """The plan or the problems of a config with one model."""
    return only_model(preflight_of(config(model, settings, file), hardware, retired_gpus=retired_gpus))


def only_model(result):
    (model,) = result.models or [PlannedModel()]
    plan = model.plan if model.HasField("plan") else None
    return PlannedModel(plan=plan, problems=result.problems, exit_code=result.exit_code)


def preflight_of(whole_config, hardware=None, **setup_fields):
    setup = Setup(
        config_json=whole_config.model_dump_json(),
        tokenizer_files=[f"{tempfile.mkdtemp(dir=_RUN.name)}/tokenizer.json" for _ in whole_config.models],
        hardware_json=json.dumps({"gpus": []} if hardware is None else hardware),
        check_only=True,
        **setup_fields,
    )
    return check(setup, Progress())


def sampling(**values):
    return Sampling(**{"top_p": 1, "repetition_penalty": 1, "max_tokens": 16, "logprobs": 0, **values})


@dataclass
class Output:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str = ""
    error: str = ""


class Local:
    """On the CPU, `model.dtype` is float32 unless it is given, since what `auto` rounds depends on the processor."""

    def __init__(self, model, settings=None, hardware=None, **assigned):
        if hardware is None:
            settings = {"model.dtype": "float32", **(settings or {})}
        checked = preflight(model, settings, hardware)
        assert not checked.problems
        self.plan = checked.plan
        self.progress = Progress()
        chosen = {"backend": self.plan.replicas[0].backends[0], "cpu_isa": self.plan.cpu_isas[0], "cache_scale": 1}
        assignment = Assignment(plan=self.plan, **chosen | assigned)
        with torch.inference_mode():
            self.runner = start(assignment, WeightFiles(self.plan.model.weights, self.progress), self.progress)
        self.engine = build_engine(assignment, self.runner, self.runner.run, is_paced=False)
        self.totals = Counter()

    @torch.inference_mode()
    def run(self, batch):
        logits = self.runner.run(batch)
        return None if logits is None else logits.clone()

    @torch.inference_mode()
    def generate(self, prompts, generated=(), **values):
        outputs = [Output() for _ in prompts]
        for index, prompt in enumerate(prompts):
            tokens, crops = prompt if isinstance(prompt, Encoded) else (prompt, ())
            submit = Submit(request=index, prompt=tokens, crops=crops, generated=generated, sampling=sampling(**values))
            self.engine.add(SequenceState(submit))
        while self.engine.is_busy:
            step = self.engine.step()
            self.totals.update(
                steps=1, preemptions=step.preemptions, reused=step.reused_tokens, drafted=step.drafted_tokens
            )
            for token in step.tokens:
                output = outputs[token.request]
                assert token.position == len(generated) + len(output.tokens)
                output.tokens.append(token.id)
                output.logprobs.append(token.logprobs.logprob)
                output.finish_reason = token.finish_reason
                output.error = token.error
        return outputs
