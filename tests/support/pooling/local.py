"""The real preflight, model and engine of an embedder or a reranker, inside the test's process."""

from collections import Counter

import numpy
import torch

from shard import startup
from shard.engine.sequence import SequenceState
from shard.models.mapped_files import WeightFiles
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Pooling, Submit
from tests.support.local import preflight


def submit(tokens, request=0, call=0, **pooling):
    return Submit(request=request, call=call, prompt=tokens, pooling=Pooling(**pooling))


def vector_of(token):
    assert (token.error, token.position, token.finish_reason) == ("", 0, "stop")
    return numpy.frombuffer(token.pooled, "<f4")


class LocalPooler:
    """On the CPU, `model.dtype` is float32 unless it is given. `run` stands for the runner's, to reach other ranks."""

    def __init__(self, model, settings=None, hardware=None, run=None, **assigned):
        if hardware is None:
            settings = {"model.dtype": "float32", **(settings or {})}
        checked = preflight(model, settings, hardware)
        assert not checked.problems
        self.plan = checked.plan
        self.progress = Progress()
        self.totals = Counter()
        chosen = {"backend": self.plan.replicas[0].backends[0], "cpu_isa": self.plan.cpu_isas[0], "cache_scale": 1}
        assignment = Assignment(plan=self.plan, **chosen | assigned)
        files = WeightFiles(self.plan.model.weights, self.progress)
        with torch.inference_mode():
            if startup.reads_inputs_whole(self.plan):
                self.engine = startup.start_encoder(assignment, files, self.progress)
            else:
                self.runner = startup.start(assignment, files, self.progress)
                self.engine = startup.build_decoder_engine(assignment, self.runner, run or self.runner.run, files)

    def add(self, submits):
        for each in submits:
            self.engine.add(SequenceState(each))

    @torch.inference_mode()
    def step(self):
        output = self.engine.step()
        self.totals.update(steps=1, preemptions=output.preemptions, reused=output.reused_tokens)
        return output.tokens

    def finish(self):
        """The answers to all that has been added, in the order in which they come."""
        tokens = []
        while self.engine.is_busy:
            tokens += self.step()
        return tokens

    def vectors(self, submits):
        """[input, dimension], for inputs that come as one call."""
        for index, each in enumerate(submits):
            each.request = index
            each.call = 1
        self.add(submits)
        tokens = sorted(self.finish(), key=lambda token: token.request)
        assert [token.request for token in tokens] == list(range(len(submits)))
        return numpy.stack([vector_of(token) for token in tokens])
