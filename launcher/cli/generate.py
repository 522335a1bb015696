"""`launcher generate` and `launcher chat`."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import ApiKey, CaCert, fail
from launcher.wording import printable

if TYPE_CHECKING:
    from launcher.client import Client, Prompt

Address = Annotated[str, typer.Option(help="The server's gRPC address.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="By default, until the answer ends.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
Tls = Annotated[bool, typer.Option("--tls", help="Use TLS, and trust the usual authorities.")]
_DEFAULT_ADDRESS = "127.0.0.1:8001"
_EXIT_USAGE = 2


def generate(
    prompt: Annotated[str, typer.Argument(help="The question; - reads it from standard input.")],
    address: Address = _DEFAULT_ADDRESS,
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

    text = _valid(sys.stdin.buffer.read().decode(errors="replace") if prompt == "-" else prompt)
    with Client(address, api_key=api_key, tls=ca_cert or tls) as client:
        try:
            as_chat = text and not raw and client.info()["has_chat_template"]
            asked: Prompt = [{"role": "user", "content": text}] if as_chat else text
            _print_answer(client, asked, max_tokens=max_tokens, temperature=temperature, seed=seed)
        except ClientError as error:
            fail(error, _EXIT_USAGE if error.code == "INVALID_ARGUMENT" else os.EX_TEMPFAIL)


def chat(
    address: Address = _DEFAULT_ADDRESS,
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

    opening = [{"role": "system", "content": _valid(system)}] if system else []
    history = opening
    with Client(address, api_key=api_key, tls=ca_cert or tls) as client:
        try:
            model = client.info()["model"]
        except ClientError as error:
            fail(error, os.EX_TEMPFAIL)
        if sys.stdin.isatty():
            import readline  # noqa: F401 - gives input() line editing

            print(f"{printable(model)}. Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.")
        while (question := _ask()) is not None:
            if question == "/clear":
                history = opening
            elif question:
                asked = [*history, {"role": "user", "content": question}]
                try:
                    answer = _print_answer(client, asked, max_tokens=max_tokens, temperature=temperature, seed=seed)
                    history = [*asked, {"role": "assistant", "content": answer}]
                except ClientError as error:
                    print(f"error: {printable(str(error))}", file=sys.stderr)
                except KeyboardInterrupt:
                    pass


def _ask() -> str | None:
    try:
        return _valid(input("> " if sys.stdin.isatty() else "")).strip()
    except UnicodeDecodeError:
        print("error: that line is not valid text in this locale", file=sys.stderr)
        return ""
    except (EOFError, KeyboardInterrupt):
        print()
        return None


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _print_answer(client: "Client", prompt: "Prompt", **parameters: Any) -> str:
    answer = ""
    try:
        for piece in client.stream(prompt, **parameters):
            answer += piece.text
            print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
    finally:
        if answer:
            print()
    return answer
