"""A call that embeds: how its inputs reach replicas, and what becomes of them when those are lost."""

import asyncio
import json
from array import array

import pytest

from launcher.router.answers.record import Record
from launcher.router.api.retrieval.bodies import read_embeddings
from launcher.router.pooling.service import pooling
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.memory import Charge
from launcher.router.requests.request import Caller
from launcher.router.requests.served_model import ServedModel
from launcher.router.service import Incoming
from shard_proto.v1.control_pb2 import Plan
from shard_proto.v1.engine_pb2 import Token
from tests.launcher.router.fakes import MAX_QUEUE, RECOVERY_TIMEOUT, Router, settle, write_tokenizer


class EmbeddingRouter(Router):
    def __init__(self, tokenizer_file):
        super().__init__(tokenizer_file)
        self.view.intake.destinations[0].info.task = "embed"

    def send_plan(self, generation):
        model = {"name": "letters", "tokenizer_file": str(self._tokenizer_file), "vocab_size": 4096}
        model["pooling"] = {"task": "embed", "dimensions": 2, "inputs_json": "{}"}
        self.service.gate.add(ServedModel(Plan(generation=generation, max_context=16, model=model)))

    async def embed(self, count):
        """Returns the call's task. Each input is one token, which is its index."""
        task = asyncio.create_task(self._embed(json.dumps({"input": [[index] for index in range(count)]}).encode()))
        await settle()
        return task

    async def _embed(self, body):
        def prepare(bench, _):
            return read_embeddings(bench._replace(is_in_helper=True), body)

        incoming = Incoming(b"", Caller(), Record(), Charge(self.service.memory))
        async with pooling(self.service, "embed", prepare, incoming) as (call, _):
            vectors = {index: array("f", pooled).tolist() async for index, pooled in call.vectors()}
        return [vectors[index] for index in range(len(vectors))]


@pytest.fixture
def router(tmp_path):
    return EmbeddingRouter(write_tokenizer(tmp_path))


async def answer(shard, count=None, mark=0):
    """The last come first. A vector is the input's token and the mark."""
    submits = [shard.running.pop(request) for request in list(shard.running)[::-1][:count]]
    vectors = [array("f", [submit.prompt[0], mark]).tobytes() for submit in submits]
    pairs = zip(submits, vectors, strict=True)
    await shard.deliver([Token(request=each.request, attempt=each.attempt, pooled=vector) for each, vector in pairs])


async def test_a_large_call_takes_one_place_and_feeds_every_replica_a_bounded_share(router):
    shards = await router.serve(replicas=2)
    call = await router.embed(2048)
    assert router.metric("launcher_requests_live") == 1
    for _ in range(2):
        assert [len(shard.running) for shard in shards] == [512, 512]
        for shard in shards:
            await answer(shard)
    assert call.result() == [[index, 0] for index in range(2048)]
    assert sum(len(shard.submits) for shard in shards) == 2048


async def test_calls_share_a_replica_and_a_full_queue_refuses_the_next(router):
    (shard,) = await router.serve()
    calls = [await router.embed(600) for _ in range(MAX_QUEUE + 1)]
    assert calls.pop().exception().kind is ErrorKind.OVERLOADED
    await answer(shard)
    assert len(shard.running) == 512
    assert len({submit.call for submit in shard.running.values()}) == MAX_QUEUE
    for call in calls:
        call.cancel()
    await settle()
    assert not shard.running
    assert router.metric("launcher_requests_total", outcome="cancelled") == MAX_QUEUE


async def test_only_unanswered_inputs_are_sent_again_after_a_crash(router):
    (shard,) = await router.serve()
    call = await router.embed(5)
    await answer(shard, 2)
    await router.lose_replica()
    assert router.metric("launcher_requests_held") == router.metric("launcher_migrated_requests_total") == 1
    await answer(await router.start_replica(), mark=1)
    assert call.result() == [[0, 1], [1, 1], [2, 1], [3, 0], [4, 0]]


async def test_a_call_fails_if_no_replica_returns(router):
    await router.serve()
    call = await router.embed(600)
    await router.lose_replica()
    await asyncio.sleep(RECOVERY_TIMEOUT + 1)
    assert str(call.exception()).startswith("no replica returned")
    assert not (await router.start_replica()).submits


async def test_a_shards_error_names_the_input_and_withdraws_the_others(router):
    (shard,) = await router.serve()
    call = await router.embed(3)
    await shard.deliver([Token(request=shard.running.popitem()[0], attempt=1, error="no numbers")])
    with pytest.raises(RequestError, match=r"input\.2: no numbers"):
        call.result()
    assert not shard.running


async def test_a_call_whose_generation_fails_is_computed_whole_by_the_next(router):
    (old,) = await router.serve()
    call = await router.embed(3)
    await answer(old, 1)
    (new,) = await router.start_generation(2, replicas=1)
    await router.set_intake(2)
    assert 1 in router.reported("router_generations")[-1].in_use
    router.view.generations.remove(1)
    await router.lose_replica(generation=1)
    await answer(new, mark=1)
    assert call.result() == [[0, 1], [1, 1], [2, 1]]
