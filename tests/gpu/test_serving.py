"""A server with the default back end: its answers, its graphs, a kill, a reload and packed weights."""

import signal
from concurrent.futures import ThreadPoolExecutor

from shard.batch import Batch, pages_for
from shard_kernels.page_table import Span
from tests.support import oracle
from tests.support.local import Local
from tests.support.streams import GATE, Stream, held_stream, release

TOLERANCES = (0.2, 0.2)  # of a log-probability and of a near-tie, in 16 bits


def test_answers_a_kill_and_a_reload(launch, model, backends, tmp_path):
    """One server does it all, since each start takes a good part of the time that there is."""
    config = tmp_path / "config.toml"
    config.write_text("")
    server = launch({"supervisor.spares": 1}, fault=GATE, arguments=[config])
    prompts = oracle.random_prompts([3000, *range(1, 19)])
    oracle.assert_served(server, model, prompts, 24, *TOLERANCES)
    assert (server.shard()["attention"], server.status()["remedies"]) == (backends[0], [])
    has_graphs = server.events("GPU cache sized")[0]["cuda_graphs"]
    assert has_graphs == (backends[0] != "sdpa")

    sampled = {"temperature": 1, "seed": 1, "top_p": 0.9, "top_k": 50, "frequency_penalty": 0.5}
    assert Stream(server, "a", **sampled).result() == Stream(server, "a", **sampled).result()
    letters = {"type": "regex", "regex": "[a-f]{900}"}
    constrained = Stream(server, "a", "http", response_format=letters, ignore_eos=False, **sampled).result()
    assert constrained.text and set(constrained.text) <= set("abcdef")

    server.wait_spares()
    stream = held_stream(server, "a", **sampled)
    server.kill_shard()
    release(server)
    assert stream.result().usage == (1, 60)
    oracle.assert_served(server, model, prompts[1:], 24, *TOLERANCES)
    if has_graphs:
        server.wait_event("CUDA graphs captured")
    oracle.assert_served(server, model, prompts[1:4], 24, *TOLERANCES)

    stream = held_stream(server, "a")
    config.write_text("[shards]\nmax_step_tokens = 512")
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("GPU cache sized", 3)
    release(server)
    assert stream.result().usage == (1, 60)
    server.wait(lambda: server.metric("launcher_reloads_total", outcome="done"), "the reload")
    oracle.assert_served(server, model, prompts[:2], 24, *TOLERANCES)
    assert server.incidents("cause") == [("killed",)]


def test_packed_weights_answer_as_on_the_cpu(launch, model, backends):
    """The prompts take the products for many rows, and the graphs those for few."""
    quantize = {"model.quantize": "int4"}
    server = launch(quantize)
    prompts = oracle.random_prompts([600, *range(1, 19)])
    asked = {"max_tokens": 12, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(lambda prompt: server.client.generate(prompt, **asked), prompts))
    assert (server.shard()["attention"], server.status()["remedies"]) == (backends[0], [])
    assert server.events("GPU cache sized")[0]["cuda_graphs"] == (backends[0] != "sdpa")

    on_the_cpu = Local(model, {**quantize, "model.dtype": "float32"})
    for prompt, result in zip(prompts, results, strict=True):
        tokens = [*prompt, *result.token_ids[:-1]]
        pages = pages_for(len(tokens), on_the_cpu.runner.backend.settings.page_size)
        batch = Batch.of(tokens, [Span(0, len(tokens), list(range(pages)))], range(len(prompt) - 1, len(tokens)))
        oracle.assert_likeliest(on_the_cpu.run(batch), result.token_ids, result.logprobs, *TOLERANCES)
