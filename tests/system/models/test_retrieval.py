"""Embedders and rerankers on real servers, with real clients, against sentence-transformers."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import ClientError
from tests.support import checkpoints
from tests.support.pooling import reference, tiny
from tests.support.pooling.reference import assert_close
from tests.support.server import Server

LONG = "The for statement is used to iterate over the elements of a sequence. " * 50
TEXTS = list(filter(None, reference.TEXTS))
QUERY = "What does a class define?"
MANY = [[5 + index % 400, 5 + index // 400, *[9] * (index % 7)] for index in range(1500)]  # more than go out at once
POISON = [7, 7, 7, 7]
FAULTS = f"""
steps = []

@around("shard.pooling.encoder_engine:EncoderEngine.step")
def step(step, engine):
    if any(list(each.tokens) == {POISON} for each in engine.sequences.values()):
        crash(signal.SIGSEGV)
    if (folder / "closed").exists() and len(steps) >= 2:
        (folder / "held").touch()
        while (folder / "closed").exists():
            progress().advance()
            time.sleep(0.005)
        steps.clear()
    output = step(engine)
    if output.tokens and (folder / "closed").exists():
        steps.append(None)
    return output
"""


def serve(folder, models, settings=None, **options):
    tables = [f'[[model]]\nid = "{path}"\nserved_name = "{name}"\ndtype = "float32"\n' for name, path in models.items()]
    (folder / "config.toml").write_text("\n".join(tables))
    return Server(None, folder, settings, arguments=[folder / "config.toml"], forked=True, **options)


def sdk_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def vectors_of(response):
    assert [each.index for each in response.data] == list(range(len(response.data)))
    return numpy.array([each.embedding for each in response.data], numpy.float32)


def scores_of(results):
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    return numpy.array([[result["relevance_score"]] for result in sorted(results, key=lambda each: each["index"])])


@pytest.fixture(scope="module")
def models():
    return {"embed": checkpoints.download(reference.MINILM), "rerank": checkpoints.download(reference.MS_MARCO)}


@pytest.fixture(scope="module")
def _real(models, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("real"), models) as server:
        yield server.wait_ready()


@pytest.fixture
def real(_real):
    yield _real
    _real.assert_untroubled()


def test_minilm_gives_the_librarys_vectors_in_every_form(real, models):
    texts = [*TEXTS, LONG]
    expected = reference.embed(models["embed"], texts)
    create = sdk_of(real).embeddings.create
    response = create(model="embed", input=texts, extra_body={"truncate": True})
    vectors = vectors_of(response)
    assert_close(vectors, expected.vectors)
    tokens = [list(submit.prompt) for submit in expected.submits]
    assert response.model == "embed"
    assert response.usage.prompt_tokens == response.usage.total_tokens == sum(map(len, tokens))
    assert_close(vectors_of(create(model="embed", input=tokens, encoding_format="float")), vectors)
    assert_close(vectors_of(create(model="embed", input=tokens[1])), vectors[1:2])
    assert_close(numpy.array(real.client.embed(texts, truncate=True)), vectors)
    assert_close(numpy.array(real.client.embed(tokens, model="embed")), vectors)

    alone = vectors_of(create(model="embed", input=TEXTS[0]))
    assert (vectors_of(create(model="embed", input=TEXTS[0], encoding_format="float")) == alone).all()
    shortened = alone[:, :32] / numpy.linalg.norm(alone[:, :32])
    assert_close(vectors_of(create(model="embed", input=TEXTS[0], dimensions=32)), shortened)
    assert_close(numpy.array(real.client.embed(TEXTS[0], dimensions=32)), shortened)


def test_ms_marco_gives_the_librarys_scores(real, models):
    texts = [*TEXTS, LONG]
    raw = reference.rerank(models["rerank"], [(QUERY, text) for text in texts]).vectors
    body = {"query": QUERY, "documents": texts, "truncate": True}
    for route in ("/v1/rerank", "/v2/rerank", "/rerank"):
        assert_close(scores_of(real.post(route, **body).json()["results"]), 1 / (1 + numpy.exp(-raw)))
    assert_close(scores_of(real.post("/rerank", **body, raw_scores=True).json()["results"]), raw)
    assert_close(scores_of(real.client.rerank(QUERY, texts, truncate=True, raw_scores=True)), raw)

    documents = [{"text": text} for text in TEXTS]
    answer = real.post("/v1/rerank", model="rerank", query=QUERY, documents=documents, top_n=2, return_documents=True)
    best = [(each["index"], each["document"]) for each in answer.json()["results"]]
    assert best == [(0, documents[0]), (4, documents[4])]
    assert [each["index"] for each in real.client.rerank(QUERY, TEXTS, top_n=2)] == [0, 4]


def test_an_input_that_is_too_long_is_refused_with_its_index(real):
    length = len(real.client.tokenize(LONG, model="embed"))
    with pytest.raises(openai.BadRequestError, match=f"input.1: has {length} tokens.* at most 256") as raised:
        sdk_of(real).embeddings.create(model="embed", input=["a", LONG])
    assert (raised.value.param, raised.value.code) == ("input.1", "context_length_exceeded")
    with pytest.raises(ClientError, match=r"documents.2: has \d+ tokens with the query.* at most 512") as raised:
        real.client.rerank(QUERY, ["a", "b", LONG])
    assert raised.value.code == "INVALID_ARGUMENT"


def test_a_request_for_the_wrong_task_is_told_the_right_route(real):
    for route, body, right_route in [
        ("/v1/chat/completions", {"model": "embed", "messages": [{"role": "user", "content": "a"}]}, "/v1/embeddings"),
        ("/generate", {"inputs": "a"}, "/v1/embeddings"),
        ("/v1/embeddings", {"model": "rerank", "input": "a"}, "/v1/rerank"),
        ("/v1/rerank", {"model": "embed", "query": "a", "documents": ["b"]}, "/v1/embeddings"),
    ]:
        response = real.post(route, **body)
        assert response.is_client_error
        assert right_route in response.text
    with pytest.raises(ClientError, match="Rerank in gRPC"):
        real.client.embed("a", model="rerank")
    assert real.post("/v1/embeddings", model="other", input="a").status_code == 404


def test_such_a_model_is_described_and_its_calls_are_counted(real):
    assert real.client.info(model="rerank")["task"] == "rerank"
    assert real.get("/info").json()["max_input_tokens"] == 256
    assert real.post("/tokenize", model="embed", prompt="hello").json()["tokens"] == [101, 7592, 102]

    def counts():
        finished = real.metric("launcher_requests_total", model="embed", outcome="finished")
        names = ("prompt_tokens_total", "request_duration_seconds_count", "generated_tokens_total")
        return numpy.array([finished, *(real.metric(f"launcher_{name}", model="embed") for name in names)])

    before = counts()
    response = real.http.post(f"{real.url}/v1/embeddings", json={"input": ["hello"] * 2}, headers={"x-request-id": "a"})
    assert response.headers["x-request-id"] == "a"
    answer = response.json()
    assert list(counts() - before) == [1, 6, 1, 0]
    (event,) = real.wait(lambda: [each for each in real.events() if each.get("request_id") == answer["id"]])
    assert (event["event"], event["model"], event["inputs"], event["attempts"]) == ("request finished", "embed", 2, 1)


@pytest.mark.long
def test_any_body_gets_an_answer_or_a_refusal(real):
    words = st.text(st.characters(), max_size=6) | st.sampled_from(["left", "END", "query", "base64", "[SEP]", " "])
    numbers = st.integers(-2, 5) | st.sampled_from([384, 2**31, 2**64, 2.0, 0.5])
    values = st.recursive(
        st.none() | st.booleans() | numbers | words,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("text"), inner),
        max_leaves=4,
    )
    names = (
        "input query documents dimensions encoding_format top_n truncate truncate_prompt_tokens truncation_side task "
        "input_type instruction prompt_name normalize return_documents raw_scores max_tokens_per_doc rank_fields"
    )

    @settings(max_examples=500, deadline=None)
    @given(st.dictionaries(st.sampled_from(names.split()), values, max_size=2))
    def check(fields):
        for route, body in [("/v1/embeddings", {"input": "a b"}), ("/rerank", {"query": "a", "documents": ["b c"]})]:
            response = real.http.post(real.url + route, content=json.dumps(body | fields))
            assert response.status_code in (200, 400), response.text
            assert response.json()

    check()


@pytest.mark.long
def test_decoders_embed_and_rerank_as_in_the_library(tmp_path):
    prompt = "Instruct: find it\nQuery:"
    embedder = tiny.embedder(tmp_path / "embed", "qwen3", ("lasttoken",), prompts={"query": prompt})
    reranker = tiny.causal_reranker(tmp_path / "rerank")
    texts = [*TEXTS, LONG]
    with serve(tmp_path, {"embed": embedder, "rerank": reranker}) as server:
        server.wait_ready()
        vectors = server.client.embed(texts, input_type="query", truncate=True)
        assert_close(numpy.array(vectors), reference.embed(embedder, texts, prompt).vectors)
        results = server.client.rerank("A class?", texts, truncate=True, raw_scores=True)
        assert_close(scores_of(results), reference.rerank(reranker, [("A class?", text) for text in texts]).vectors)
        assert len(server.client.embed(MANY)) == len(MANY)
        server.assert_untroubled()


@pytest.fixture
def small(tmp_path, request):
    folder = tiny.embedder(tmp_path / "model")
    settings = {"model.dtype": "float32", "model.served_name": "small", **getattr(request, "param", {})}
    with Server(folder, tmp_path, settings, fault=FAULTS, forked=True) as server:
        yield server.wait_ready()


def embed_many(server, inputs=MANY):
    return vectors_of(sdk_of(server).embeddings.create(model="small", input=inputs))


def held_call(server, pool, call=embed_many):
    """Returns once a shard has answered some of its inputs, and stands still."""
    (server.folder / "held").unlink(missing_ok=True)
    server.trigger("closed")
    future = pool.submit(call, server)
    server.wait((server.folder / "held").exists)
    assert not future.done()
    return future


def test_a_call_outlives_its_shard_and_its_router(small):
    expected = embed_many(small)
    with ThreadPoolExecutor() as pool:
        for pid_of in (lambda: small.shard()["pid"], lambda: small.status()["router_pid"]):
            call = held_call(small, pool)
            os.kill(pid_of(), signal.SIGKILL)
            (small.folder / "closed").unlink()
            assert_close(call.result(), expected)
    small.wait_event("request finished", 3)
    assert [event["attempts"] for event in small.events("request finished")] == [1, 2, 2]
    names = ("migrated", "taken_over", "lost")
    assert [small.metric(f"launcher_{name}_requests_total") for name in names] == [1, 1, 0]


@pytest.mark.long
def test_the_grpc_client_calls_again_when_the_router_dies(small):
    expected = embed_many(small)
    with ThreadPoolExecutor() as pool:
        call = held_call(small, pool, lambda server: server.client.embed(MANY))
        os.kill(small.status()["router_pid"], signal.SIGKILL)
        (small.folder / "closed").unlink()
        assert_close(numpy.array(call.result()), expected)


@pytest.mark.long
def test_a_half_written_answer_is_finished_by_the_next_router_and_not_computed_again(tmp_path):
    folder = tiny.embedder(tmp_path / "model", dense=[{"out_features": 2048}])  # for more bytes than sockets hold
    with Server(folder, tmp_path, forked=True) as server:
        server.wait_ready()
        with server.http.stream("POST", f"{server.url}/v1/embeddings", json={"input": MANY}) as response:
            os.kill(server.status()["router_pid"], signal.SIGKILL)
            server.wait(server.incidents)
            answer = json.loads(response.read())
        assert [len(each["embedding"]) for each in answer["data"]] == [2048] * len(MANY)
        assert server.metric("launcher_prompt_tokens_total") == answer["usage"]["prompt_tokens"]
        assert server.metric("launcher_lost_requests_total") == 0


@pytest.mark.long
def test_a_client_that_leaves_frees_the_shard(small):
    with ThreadPoolExecutor() as pool:
        call = held_call(
            small, pool, lambda server: httpx.post(f"{server.url}/v1/embeddings", json={"input": MANY}, timeout=3)
        )
        assert small.metric("launcher_requests_live") == 1
        with pytest.raises(httpx.ReadTimeout):
            call.result()
    small.wait_event("request cancelled")
    (small.folder / "closed").unlink()
    small.assert_untroubled()
    small.wait(lambda: small.metric("launcher_requests_waiting") == 0)


@pytest.mark.long
@pytest.mark.parametrize("small", [{"shards.replicas": 2}], indirect=True)
def test_an_input_that_crashes_shards_fails_only_its_own_call(small):
    expected = embed_many(small)
    assert small.get("/metrics").text.count("launcher_requests_running{") == 2, "each replica has had inputs"
    with ThreadPoolExecutor() as pool:
        innocent = pool.submit(embed_many, small)
        for _ in range(2):
            with pytest.raises(openai.InternalServerError, match=r"input.2: this request crashed \d+ shards"):
                embed_many(small, [[8], [9], POISON])
        assert_close(innocent.result(), expected)
    assert_close(embed_many(small), expected)
