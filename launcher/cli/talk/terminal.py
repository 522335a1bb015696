"""Text from the user, and answers to the user."""

import sys
from collections.abc import Iterable

import typer

from launcher.cli.options import print_note
from launcher.cli.talk.model import Message, Piece
from launcher.wording import printable


def without_surrogates(text: str) -> str:
    """Python turns the bytes that a locale cannot decode into surrogates, which no server takes."""
    return text.encode(errors="replace").decode()


def print_answer(pieces: Iterable[Piece]) -> Message:
    """Prints the answer as it arrives, and returns it as a message. Only a terminal is spared its control characters.

    Reasoning is dimmed. It goes to standard error if the answer goes to a file or a pipe.
    """
    content = ""
    reasoning = ""
    finish_reason = None
    reasoning_file = sys.stdout if sys.stdout.isatty() else sys.stderr
    try:
        for piece in pieces:
            if piece.reasoning:
                reasoning += piece.reasoning
                typer.secho(printable(piece.reasoning), reasoning_file, nl=False, dim=True)
            if piece.text and reasoning and not content:
                print("\n", file=reasoning_file, flush=True)
            content += piece.text
            finish_reason = piece.finish_reason
            print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
    finally:
        if content or reasoning:
            print(file=sys.stdout if content else reasoning_file, flush=True)
    if finish_reason == "length":
        print_note("(cut short by --max-tokens, or by the end of the model's context)")
    return {"role": "assistant", "content": content, "reasoning": reasoning}
