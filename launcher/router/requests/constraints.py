"""The grammar, if any, that a request's format and tools come to."""

import asyncio
import json
from functools import cache

from launcher.router.requests.errors import invalid
from launcher.router.requests.request import Chat, Request
from launcher.text import grammar, tools
from launcher.text.codec import Codec
from shard.grammar_compiler import compiler_threads

_threads = cache(compiler_threads)


def offered_tools(request: Request) -> tools.Tools | None:
    given = request.prompt.tools if isinstance(request.prompt, Chat) else None
    return given if given and given.choice != "none" else None


async def grammar_for(request: Request, codec: Codec, *, can_end: bool) -> str:
    offered, given = offered_tools(request), request.parameters
    if not (offered or request.format):
        return ""
    field = request.format.field if request.format and not offered else "tools"
    if given.ignore_eos or given.min_tokens:
        raise invalid(field, "decides where the answer ends, so it cannot be combined with ignore_eos or min_tokens")
    if not can_end:
        raise invalid(field, "needs an end token, and this model has none")
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads(), _build, request, codec)
    except grammar.GrammarError as error:
        raise invalid(field, f"cannot be enforced: {error}") from None


def _build(request: Request, codec: Codec) -> str:
    def spell(marker: str) -> str:
        # llguidance matches an added token only by its id.
        return f"<[{codec.added[marker]}]>" if marker in codec.added else json.dumps(marker)

    answer, offered = request.format.rule if request.format else None, offered_tools(request)
    plain = tools.grammar(codec.dialect, offered, answer, json.dumps) if offered else f"start: {answer}"
    if len(plain) > grammar.MAX_CHARACTERS:
        raise grammar.GrammarError(f"it has {len(plain)} characters, and the limit is {grammar.MAX_CHARACTERS}")
    grammar.check(plain)
    asides = [text for text, token in codec.added.items() if text.startswith("<") and token not in codec.special]
    others = " | ".join(spell(text) for text in asides if text not in codec.dialect.markers)
    return tools.grammar(codec.dialect, offered, answer, spell, others) if offered else plain
