"""From a body to a `PreparedCall`. This is all the work whose cost a client can raise, so it may run in a helper."""

import hashlib
import secrets
import time
import uuid
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from launcher.config.schema import ServerConfig
from launcher.router.requests.constraints import Constraint, constrain
from launcher.router.requests.errors import invalid
from launcher.router.requests.prefix_hashes import prefix_hashes
from launcher.router.requests.prepared import PreparedCall, PreparedChoice, PreparedPrompt, TextRules
from launcher.router.requests.request import MAX_CALL_TOKENS, USUAL_ENCODING, Chat, Encoded, Encoding, Prompt, Request
from launcher.router.requests.served_model import ServedModel
from launcher.router.requests.validation import Body, parse_body
from launcher.text.parsing.answer import Expectation
from launcher.text.syntax.frames import Start
from shard_proto.v1.engine_pb2 import Sampling, Submit

_BYTES_PER_PIXEL = 3
_ECHOED_BODIES = 4
_SEED_BITS = 64
_FINGERPRINT_BYTES = 8
_TOKENS_THAT_OPEN_A_TURN = 64
_MOST_IGNORED = 16
_Result = TypeVar("_Result")
_Body = TypeVar("_Body", bound=Body)


class NeedsHelper(Exception):
    """A small body has turned out to ask for work that may be costly."""


class Workbench(NamedTuple):
    model: ServedModel
    limits: ServerConfig
    is_in_helper: bool
    fetched: Mapping[int, bytes] = {}  # what `NeedsImages` has asked for
    ignored: list[str] | None = None  # gathers the names of unknown fields

    def parse(self, kind: type[_Body], body: bytes) -> _Body:
        return kind.parse(parse_body(body), self.ignored)

    def encode(self, prompt: Prompt, encoding: Encoding = USUAL_ENCODING) -> Encoded:
        if isinstance(prompt, Chat) and not self.is_in_helper:
            # A template may loop or repeat as often as a number says.
            has_amounts = not all(isinstance(value, bool | str) for value in prompt.options.variables.values())
            if prompt.images or has_amounts:
                raise NeedsHelper
        return self.model.encode(prompt, self.limits, encoding, self.fetched)


Work = Callable[[Workbench, bytes], _Result]
"""Takes a body. It, its result and its errors must be fit to be pickled, and it may be begun more than once."""

ReadRequest = Callable[[Workbench, bytes], Request]
"""A protocol's part of the preparation."""


def prepare_call(read: ReadRequest, bench: Workbench, body: bytes) -> PreparedCall:
    ignored: list[str] = []
    request = read(bench._replace(ignored=ignored), body)
    model = bench.model
    model.check_name(request.model)
    if (request.format or request.offered_tools) and not bench.is_in_helper:
        raise NeedsHelper
    prompts = _prepare_prompts(request, bench)
    start = _start(request, prompts[0], model)
    constraint = constrain(request, model.codec, start, has_end_token=bool(model.plan.model.stop_token_ids))
    sampling = model.sampling(request, constraint.grammar, bench.limits)
    return PreparedCall(
        id=f"{request.id_prefix}-{uuid.uuid4().hex}",
        created=int(time.time()),
        generation=model.generation,
        destination=model.name,
        model_name=sampling.adapter.name or model.name,
        prompts=prompts,
        choices=_prepare_choices(request, prompts, sampling, model),
        sampling=sampling,
        text_rules=_text_rules(request, model, start, constraint),
        style=request.style,
        ignored=list(dict.fromkeys([*ignored, *constraint.unenforced]))[:_MOST_IGNORED],
        priority=request.priority,
    )


def _prepare_prompts(request: Request, bench: Workbench) -> list[PreparedPrompt]:
    model = bench.model
    prepared = []
    all_tokens = 0
    all_echoed = 0  # characters
    for prompt in request.prompts:
        tokens, crops = bench.encode(prompt, request.encoding)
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


def _start(request: Request, prompt: PreparedPrompt, model: ServedModel) -> Start:
    chat = request.chat
    if chat is None:
        return Start.IN_CONTENT
    tools = request.offered_tools
    if not model.separates_reasoning(request):
        # Inline reasoning would stand in the content, where the client expects only its format, or nothing.
        if request.format:
            return Start.IN_CONTENT
        if tools and tools.choice == "required":
            return Start.PAST_REASONING
    prompt_end = model.codec.decode(prompt.tokens[-_TOKENS_THAT_OPEN_A_TURN:], with_special=True)
    continued = str(chat.messages[-1]["content"]) if chat.options.continues else None
    return model.codec.dialect.start_after(prompt_end, continued)


def _text_rules(request: Request, model: ServedModel, start: Start, constraint: Constraint) -> TextRules:
    chat = request.chat
    stops = list(request.parameters.stop)
    turn_ends = []
    if chat and not request.parameters.ignore_eos:
        turn_ends = [stop for stop in model.plan.model.chat_stops if stop not in stops]
    expectation = None
    if chat and (constraint.functions or model.codec.dialect.frame):
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in chat.messages)
        expectation = Expectation(start, model.separates_reasoning(request), constraint.functions, earlier_calls)
    has_format = request.format is not None  # its grammar has seen the first token's leading space, which must stay
    return TextRules(
        stops=stops + turn_ends,
        turn_ends=turn_ends,
        stop_text=request.stop_text,
        continues_text=has_format or not chat or chat.options.continues,
        shows_special_tokens=request.shows_special_tokens,
        expectation=expectation,
    )
