"""From a body to a `PreparedCall`. This is all the work whose cost a client can raise, so it may run in a helper."""

import hashlib
import secrets
import time
import uuid
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from launcher.config.schema import ServerConfig
from launcher.router.requests.constraints import grammar_for
from launcher.router.requests.errors import invalid
from launcher.router.requests.prefix_hashes import prefix_hashes
from launcher.router.requests.prepared import PreparedCall, PreparedChoice, PreparedPrompt, TextRules
from launcher.router.requests.request import MAX_CALL_TOKENS, Chat, Encoded, Prompt, Request
from launcher.router.requests.served_model import ServedModel
from shard_proto.v1.engine_pb2 import Sampling, Submit

_BYTES_PER_PIXEL = 3
_ECHOED_BODIES = 4
_SEED_BITS = 64
_FINGERPRINT_BYTES = 8
_Result = TypeVar("_Result")


class NeedsHelper(Exception):
    """A small body has turned out to ask for work that may be costly."""


class Workbench(NamedTuple):
    model: ServedModel
    limits: ServerConfig
    is_in_helper: bool
    fetched: Mapping[int, bytes] = {}  # what `NeedsImages` has asked for

    def encode(self, prompt: Prompt, truncate: int | None = None) -> Encoded:
        if isinstance(prompt, Chat) and prompt.images and not self.is_in_helper:
            raise NeedsHelper
        return self.model.encode(prompt, self.limits, truncate, self.fetched)


Work = Callable[[Workbench, bytes], _Result]
"""Takes a body. It, its result and its errors must be fit to be pickled, and it may be begun more than once."""

ReadRequest = Callable[[Workbench, bytes], Request]
"""A protocol's part of the preparation."""


def prepare_call(read: ReadRequest, bench: Workbench, body: bytes) -> PreparedCall:
    request = read(bench, body)
    model = bench.model
    model.check_name(request.model)
    if (request.format or request.offered_tools) and not bench.is_in_helper:
        raise NeedsHelper
    grammar = grammar_for(request, model.codec, has_end_token=bool(model.plan.model.stop_token_ids))
    prompts = _prepare_prompts(request, bench)
    sampling = model.sampling(request, grammar, bench.limits)
    return PreparedCall(
        id=f"{request.id_prefix}-{uuid.uuid4().hex}",
        created=int(time.time()),
        generation=model.generation,
        model_name=model.name,
        prompts=prompts,
        choices=_prepare_choices(request, prompts, sampling, model),
        sampling=sampling,
        text_rules=_text_rules(request, model),
        style=request.style,
    )


def _prepare_prompts(request: Request, bench: Workbench) -> list[PreparedPrompt]:
    model = bench.model
    prepared = []
    all_tokens = 0
    all_echoed = 0  # characters
    for prompt in request.prompts:
        tokens, crops = bench.encode(prompt, request.truncate)
        model.check_prompt_length(prompt, len(tokens), bench.limits)
        all_tokens += request.n * len(tokens)
        if all_tokens > MAX_CALL_TOKENS and len(request.prompts) * request.n > 1:
            raise invalid("n", f"the prompts of all choices together have more than {MAX_CALL_TOKENS} tokens")
        echo = ""
        if request.echo:
            echo = prompt if isinstance(prompt, str) else model.codec.decode(tokens, with_special=True)
            all_echoed += request.n * len(echo)
            if all_echoed > bench.limits.max_request_bytes * _ECHOED_BODIES:
                raise invalid("n", f"the choices would echo more than {_ECHOED_BODIES} times server.max_request_bytes")
        prepared.append(
            PreparedPrompt(
                submit=Submit(prompt=tokens, crops=crops),
                prefix_hashes=prefix_hashes(tokens),
                echo=echo,
                image_bytes=sum(_BYTES_PER_PIXEL * crop.width * crop.height for crop in crops),
                max_tokens=model.max_tokens(request, len(tokens)),
            )
        )
    return prepared


def _prepare_choices(
    request: Request, prompts: Sequence[PreparedPrompt], sampling: Sampling, model: ServedModel
) -> list[PreparedChoice]:
    count = len(prompts) * request.n
    if len(request.resumed) not in (0, count):
        raise invalid("resume_token_ids", f"should have a list for each of {count} choices, not {len(request.resumed)}")
    settings = f"{model.generation} ".encode() + sampling.SerializeToString(deterministic=True)
    choices: list[PreparedChoice] = []
    for prompt in prompts:
        digest = hashlib.blake2b(settings + prompt.submit.SerializeToString()).digest()
        for index in range(request.n):
            resumed = request.resumed[len(choices)] if request.resumed else ()
            model.check_token_ids("resume_token_ids", resumed)
            if len(resumed) > prompt.max_tokens:
                raise invalid("resume_token_ids", f"has {len(resumed)} tokens, but max_tokens is {prompt.max_tokens}")
            # With one seed for all, the choices would be the same.
            given_seed = None if request.parameters.seed is None else (request.parameters.seed + index) % 2**_SEED_BITS
            seed = secrets.randbits(_SEED_BITS) if given_seed is None else given_seed
            identity = digest + f"{prompt.max_tokens} {given_seed}".encode()
            fingerprint = int.from_bytes(hashlib.blake2b(identity, digest_size=_FINGERPRINT_BYTES).digest())
            choices.append(PreparedChoice(prompt, seed, array("I", resumed), fingerprint))
    return choices


def _text_rules(request: Request, model: ServedModel) -> TextRules:
    stops = list(request.parameters.stop)
    if request.chat and not request.parameters.ignore_eos:
        stops += model.plan.model.chat_stops
    tools = request.offered_tools
    has_format = request.format is not None  # its grammar has seen the first token's leading space, which must stay
    return TextRules(
        stops=stops,
        keeps_stop=request.keeps_stop,
        continues_text=has_format or not request.chat,
        tool_names=[function["name"] for function in tools.functions] if tools else [],
    )
