"""`launcher generate`."""

import sys
from typing import Annotated

import typer

from launcher.cli.options import DEFAULT_URL, ApiKey, CaCert, Url, fail
from launcher.cli.talk.connect import DEFAULT_ADDRESS, Address, MaxTokens, ModelName, Seed, Temperature, Tls, connect
from launcher.cli.talk.model import AnswerError, Prompt, Sampling
from launcher.cli.talk.terminal import print_answer, without_surrogates
from launcher.cli.usage import UsageError


def generate(
    context: typer.Context,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The question, in quotes. A lone - reads it from standard input.")
    ],
    url: Url = DEFAULT_URL,
    model: ModelName = "",
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_cert: CaCert = None,
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Print one answer from a running server.

    Examples:
      launcher generate "What is the capital of France?"
      launcher generate - --max-tokens 200 < question.txt
    """
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if not prompt:
        raise UsageError("the prompt is empty")
    remote = connect(context, url, address, model, api_key, ca_cert, tls=tls)
    text = without_surrogates(prompt)
    question: Prompt = [{"role": "user", "content": text}] if remote.has_chat_template and not raw else text
    try:
        print_answer(remote.stream(question, Sampling(max_tokens, temperature, seed)))
    except AnswerError as error:
        fail(error, error.exit_code)
