"""The options that `generate` and `chat` share, and the model to which they lead."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import fail, source_of
from launcher.cli.server_http import ServerHttp, Unreachable, clean_key
from launcher.cli.talk.model import AnswerError, RemoteModel
from launcher.cli.usage import UsageError

DEFAULT_ADDRESS = "127.0.0.1:8001"
_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1

Address = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="Use gRPC at this address, in place of --url.", show_default=False)
]
ModelName = Annotated[
    str, typer.Option("--model", metavar="NAME", help="One of the server's models or adapters; by default the first.")
]
MaxTokens = Annotated[
    int | None, typer.Option(min=1, max=_INT32_MAX, metavar="N", help="End an answer after so many tokens.")
]
Temperature = Annotated[
    float, typer.Option(min=0, metavar="T", help="0 always takes the likeliest token, and more gives more variety.")
]
Seed = Annotated[int | None, typer.Option(min=0, max=_INT64_MAX, metavar="N", help="Makes sampling repeatable.")]
Tls = Annotated[bool, typer.Option("--tls", help="Use TLS, and trust the usual authorities, as https:// does.")]


def connect(
    context: typer.Context, url: str, address: str, model: str, api_key: str | None, ca_cert: Path | None, *, tls: bool
) -> RemoteModel:
    """With neither option it tries both defaults, since a server may have moved or hidden one of its two ports."""
    url_source = source_of(context, "url")
    has_address = source_of(context, "address") != "DEFAULT"
    if has_address and url_source == "COMMANDLINE":
        raise UsageError("give --url or --address, and not both")
    if has_address and address.startswith(("http://", "https://")):
        raise UsageError("--address takes a gRPC address, as HOST:PORT; give a URL to --url")

    def over_http() -> RemoteModel:
        from launcher.cli.talk.over_http import HttpModel

        return HttpModel(ServerHttp.at(url, api_key, ca_cert, tls=tls), model)

    def over_grpc() -> RemoteModel:
        from launcher.cli.talk.over_grpc import GrpcModel

        return GrpcModel(address, model, clean_key(api_key), ca_cert or tls)

    ways = [over_http, over_grpc] if url_source == "DEFAULT" else [over_http]
    try:
        return _first_that_answers([over_grpc] if has_address else ways)
    except AnswerError as error:
        fail(error, error.exit_code)


def _first_that_answers(ways: Sequence[Callable[[], RemoteModel]]) -> RemoteModel:
    failures = []
    for way in ways:
        try:
            return way()
        except Unreachable as error:
            failures.append(error)
    raise AnswerError(failures[0])
