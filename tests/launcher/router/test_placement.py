"""Which replica gets a request."""

from launcher.router.replicas.affinity import SeenPrefixes
from launcher.router.requests.prefix_hashes import prefix_hashes
from launcher.router.requests.prepared import PreparedPrompt
from shard_proto.v1.engine_pb2 import Submit


async def test_the_replica_with_the_fewest_requests_gets_the_next(router):
    first, second = await router.serve(replicas=2)
    for prompt in "abc":
        await router.call(prompt)
    assert (first.prompts, second.prompts) == (["a", "c"], ["b"])
    await first.step(5)
    await router.call("d")
    assert first.prompts == ["d"]


async def test_a_known_prefix_is_worth_one_request_for_every_256_tokens(router):
    first, second = await router.serve(replicas=2)
    history = "h" * 600
    for question in "wxyz":
        await router.call(history + question)
    assert (len(first.prompts), len(second.prompts)) == (3, 1)


async def test_a_restarted_replica_is_known_to_have_lost_its_prefixes(router):
    first, second = await router.serve(replicas=2)
    await router.call("a")
    await router.call("h" * 600)
    await first.step(5)
    await second.step(5)
    await router.lose_replica(1)
    await router.start_replica(1)
    await router.call("h" * 600)
    assert first.prompts == ["h" * 600]


async def test_replicas_that_return_together_share_the_held_requests(router):
    await router.serve(replicas=2)
    await router.lose_replica(0)
    await router.lose_replica(1)
    for prompt in "abcd":
        await router.call(prompt)
    router.view.routes[0].endpoint = "back"
    second = await router.start_replica(1)
    assert second.prompts == ["b", "d"]


def test_the_oldest_prefix_is_forgotten_from_its_end():
    seen = SeenPrefixes(capacity_tokens=256)
    old = prompt_of([1] * 200)
    new = prompt_of([2] * 128)
    seen.add(old)
    assert seen.match(old) == 192
    seen.add(new)
    assert (seen.match(old), seen.match(new), seen.match(prompt_of([3] + [1] * 200))) == (128, 128, 0)


def test_an_answer_continues_the_prefix_of_its_prompt():
    seen = SeenPrefixes(capacity_tokens=1000)
    seen.add(prompt_of([1] * 100), generated=[2] * 100)
    assert seen.match(prompt_of([1] * 100 + [2] * 200)) == 192


def prompt_of(tokens):
    return PreparedPrompt(Submit(prompt=tokens), prefix_hashes(tokens), echo="", image_bytes=0, max_tokens=1)
