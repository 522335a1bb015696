"""`launcher generate` and `launcher chat`."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import ApiKey, CaCert, fail, print_error
from launcher.wording import printable

if TYPE_CHECKING:
    from launcher.client import Client, Prompt

_DEFAULT_ADDRESS = "127.0.0.1:8001"
_EXIT_USAGE = 2
_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1

Address = Annotated[str, typer.Option(help="The server's gRPC address.")]
ModelName = Annotated[
    str, typer.Option("--model", help="A model or an adapter; by default the first model.", show_default=False)
]
MaxTokens = Annotated[int | None, typer.Option(min=1, max=_INT32_MAX, help="By default, until the answer ends.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
Seed = Annotated[int | None, typer.Option(min=0, max=_INT64_MAX, help="Makes sampling repeatable.")]
Tls = Annotated[bool, typer.Option("--tls", help="Use TLS, and trust the usual authorities.")]


def generate(
    prompt: Annotated[str, typer.Argument(help="The question; - reads it from standard input.")],
    address: Address = _DEFAULT_ADDRESS,
    model: ModelName = "",
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_cert: CaCert = None,
) -> None:
    """Stream one answer from a running server."""
    from launcher.client import Client, ClientError

    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode(errors="replace")
    text = _without_surrogates(prompt)
    with Client(address, api_key=api_key, tls=ca_cert or tls) as client:
        try:
            question: Prompt = text
            if text and not raw and client.info(model=model)["has_chat_template"]:
                question = [{"role": "user", "content": text}]
            _print_answer(client, question, model=model, max_tokens=max_tokens, temperature=temperature, seed=seed)
        except ClientError as error:
            exit_code = _EXIT_USAGE if error.code in ("INVALID_ARGUMENT", "NOT_FOUND") else os.EX_TEMPFAIL
            fail(error, exit_code)


def chat(
    address: Address = _DEFAULT_ADDRESS,
    model: ModelName = "",
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    seed: Seed = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_cert: CaCert = None,
) -> None:
    """Talk with a running server."""
    from launcher.client import Client, ClientError

    with Client(address, api_key=api_key, tls=ca_cert or tls) as client:
        try:
            name = client.info(model=model)["model"]
        except ClientError as error:
            fail(error, os.EX_TEMPFAIL)
        if sys.stdin.isatty():
            import readline  # noqa: F401 - gives input() line editing

            print(
                f"{printable(model or name)}. Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves."
            )
        sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        _converse(client, system, model=model, separate_reasoning=True, **sampling)


def _converse(client: "Client", system: str | None, **parameters: Any) -> None:
    from launcher.client import ClientError

    opening = [{"role": "system", "content": _without_surrogates(system)}] if system else []
    history = opening  # A question enters it only together with its whole answer.
    for question in _questions():
        if question == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": question}]
        try:
            history = [*messages, _print_answer(client, messages, **parameters)]
        except ClientError as error:
            print_error(error)
        except KeyboardInterrupt:
            pass


def _questions() -> Iterator[str]:
    """Yields the lines that are not blank, until the input ends or the user interrupts."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except UnicodeDecodeError:
            print_error("that line is not valid text in this locale")
            continue
        except (EOFError, KeyboardInterrupt):
            print()
            return
        question = _without_surrogates(line).strip()
        if question:
            yield question


def _without_surrogates(text: str) -> str:
    """Python turns the bytes that a locale cannot decode into surrogates, which protobuf refuses."""
    return text.encode(errors="replace").decode()


def _print_answer(client: "Client", prompt: "Prompt", **parameters: Any) -> dict[str, str]:
    """Prints the answer as it arrives, and returns it as a message. Only a terminal is spared its control characters.

    Reasoning is dimmed. It goes to standard error if the answer goes to a file or a pipe.
    """
    content = ""
    reasoning = ""
    reasoning_file = sys.stdout if sys.stdout.isatty() else sys.stderr
    try:
        for piece in client.stream(prompt, **parameters):
            if piece.reasoning:
                reasoning += piece.reasoning
                typer.secho(printable(piece.reasoning), reasoning_file, nl=False, dim=True)
            if piece.text and reasoning and not content:
                print("\n", file=reasoning_file, flush=True)
            content += piece.text
            print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
    finally:
        if content or reasoning:
            print(file=sys.stdout if content else reasoning_file)
    return {"role": "assistant", "content": content, "reasoning": reasoning}
