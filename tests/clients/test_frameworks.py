"""litellm, LangChain and OpenAI's agent framework, with only the base URL changed. `make test-clients` runs this."""

import asyncio
import os

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it would fetch a file

import agents
import litellm
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from tests.support import checkpoints
from tests.support.agents import scripted
from tests.support.agents.dialects import FAMILIES
from tests.support.agents.tool_loops import (
    FUNCTIONS,
    MAX_TOKENS,
    OFFICIAL_LOOPS,
    QUESTION,
    SCRIPTED,
    Transcript,
    chat_choice,
    check_forced,
    choices,
    follow_the_script,
)

agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def litellm_options(provider, url, model):
    return {"model": f"{provider}/{model}", "api_base": url if provider == "anthropic" else f"{url}/v1", "api_key": "x"}


def litellm_loop(provider):
    def loop(url, model, *, stream, forced):
        transcript = Transcript()
        messages = [{"role": "user", "content": QUESTION}]
        for choice in choices(forced):
            body = {"tools": TOOLS, "tool_choice": chat_choice(choice), "max_tokens": MAX_TOKENS, "temperature": 0}
            answer = litellm.completion(
                messages=messages, stream=stream, **body, **litellm_options(provider, url, model)
            )
            message = (litellm.stream_chunk_builder(list(answer)) if stream else answer).choices[0].message
            messages += [message, *transcript.answer_chat_message(message)]
        return transcript

    return loop


def langchain_model(api, url, model):
    options = {"model": model, "api_key": "x", "temperature": 0, "max_tokens": MAX_TOKENS, "max_retries": 0}
    if api == "messages":
        return ChatAnthropic(base_url=url, **options)
    return ChatOpenAI(base_url=f"{url}/v1", use_responses_api=api == "responses", **options)


def langchain_loop(api):
    def loop(url, model, *, stream, forced):
        transcript = Transcript()
        messages = [HumanMessage(QUESTION)]
        for choice in choices(forced):
            tool_choice = {"type": "none"} if (choice, api) == ("none", "messages") else choice
            bound = langchain_model(api, url, model).bind_tools(TOOLS, tool_choice=tool_choice)
            first, *rest = bound.stream(messages) if stream else [bound.invoke(messages)]
            message = sum(rest, first)
            messages.append(message)
            transcript.text = message.text
            for call in message.tool_calls:
                messages.append(ToolMessage(transcript.run(call["name"], call["args"]), tool_call_id=call["id"]))
        return transcript

    return loop


def agents_loop(model_class):
    async def run(url, model, stream, forced):
        transcript = Transcript()
        settings = iter(
            agents.ModelSettings(temperature=0, max_tokens=MAX_TOKENS, tool_choice=choice) for choice in choices(forced)
        )

        def tool(function):
            async def invoke(_, arguments):
                agent.model_settings = next(settings)
                return transcript.run(function["name"], arguments)

            return agents.FunctionTool(function["name"], function["description"], function["parameters"], invoke)

        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x", max_retries=0) as client:
            agent = agents.Agent(
                name="helper",
                instructions="Use the tools.",
                model=model_class(model, client),
                model_settings=next(settings),
                tools=list(map(tool, FUNCTIONS)),
                reset_tool_choice=False,
            )
            result = agents.Runner.run_streamed(agent, QUESTION) if stream else await agents.Runner.run(agent, QUESTION)
            if stream:
                async for _ in result.stream_events():
                    pass
        transcript.text = result.final_output
        return transcript

    return lambda url, model, *, stream, forced: asyncio.run(run(url, model, stream, forced))


LOOPS = {
    **{loop.__name__: loop for loop in OFFICIAL_LOOPS},
    **{f"litellm {provider}": litellm_loop(provider) for provider in ("openai", "hosted_vllm", "anthropic")},
    **{f"langchain {api}": langchain_loop(api) for api in ("chat", "responses", "messages")},
    "agents responses": agents_loop(agents.OpenAIResponsesModel),
    "agents chat": agents_loop(agents.OpenAIChatCompletionsModel),
}


@pytest.mark.parametrize("client", LOOPS)
def test_a_real_model(launch, client):
    settings = {**scripted.SETTINGS, "shards.threads": None}
    server = launch(settings, model=checkpoints.download(REAL_MODEL), fault=scripted.DIES_ON_REQUEST, forked=True)
    whole = LOOPS[client](server.url, "tiny", stream=False, forced=True)
    print(whole)
    check_forced(whole)
    assert LOOPS[client](server.url, "tiny", stream=True, forced=True) == whole
    for stream in (False, True):
        with scripted.shard_dying(server, after_tokens=18):
            assert LOOPS[client](server.url, "tiny", stream=stream, forced=True) == whole


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_that_reasons_and_calls_in_its_own_syntax(launch, tmp_path, name):
    server = launch(scripted.SETTINGS, model=scripted.checkpoint(tmp_path, name), fault=scripted.FAULT, forked=True)
    middle_of_a_call = follow_the_script(scripted.Script(server, name))

    def check(client, stream):
        transcript = LOOPS[client](server.url, "tiny", stream=stream, forced=False)
        assert (transcript.calls, transcript.text) == (SCRIPTED.calls, SCRIPTED.text), client
        if client.startswith("litellm"):
            assert transcript.reasoning == SCRIPTED.reasoning, client

    for client in LOOPS:
        check(client, stream=False)
        check(client, stream=True)
    with scripted.shard_dying(server, middle_of_a_call):
        check(list(LOOPS)[list(FAMILIES).index(name) % len(LOOPS)], stream=True)


def test_they_recognise_a_prompt_that_is_too_long(launch):
    server = launch({"model.served_name": "tiny"}, forked=True)
    text = "word " * 5000
    for provider in ("openai", "hosted_vllm", "anthropic"):
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.completion(
                messages=[{"role": "user", "content": text}], **litellm_options(provider, server.url, "tiny")
            )
    for api in ("chat", "responses", "messages"):
        with pytest.raises(ContextOverflowError):
            langchain_model(api, server.url, "tiny").invoke(text)
