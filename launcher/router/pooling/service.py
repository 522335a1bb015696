"""What every protocol calls to embed or rerank: such a call's life from its arrival to its end."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from launcher.router.intake.visit import Visit
from launcher.router.pooling.call import PoolingCall, about_input
from launcher.router.pooling.preparation import PreparedInputs
from launcher.router.requests.errors import RequestError
from launcher.router.requests.preparation import Work
from launcher.router.requests.request import Caller
from launcher.router.service import Incoming, InferenceService

_Style = TypeVar("_Style")


@asynccontextmanager
async def pooling(
    service: InferenceService, task: str, prepare: Work[tuple[PreparedInputs, _Style]], incoming: Incoming
) -> AsyncIterator[tuple[PoolingCall, _Style]]:
    """Takes a call in, or raises. Leaving the block, in any way, cancels what is left of it.

    `prepare` also gives what the protocol needs for its answer. Nothing is journaled: the next router begins again.
    """
    arrived_at = time.monotonic()
    takeovers = incoming.record.takeovers
    with service.visit(incoming, task) as visit:
        model = await service.model_for(visit)
        inputs, style = await service.run(prepare, incoming, model)
        incoming.charge.add(inputs.size, may_refuse=not takeovers)
        _check_not_blamed(service, inputs)
        service.metrics.log.ignored(inputs.ignored)
        if takeovers:
            visit.metrics.taken_over.add()
        visit.count_prompt(inputs.tokens)

        priority = visit.key.priority_for(inputs.priority)
        call = PoolingCall(inputs, priority, model, service.dispatcher, lambda: service.gate.places[visit.name])
        visit.has_begun = True
        visit.on_view = partial(_follow_generation, service, call, visit)
        visit.on_view()
        submitted_at = time.monotonic()
        error = None
        try:
            yield call, style
            visit.is_finished = call.is_complete
        except RequestError as failure:
            error = failure
            raise
        finally:
            call.withdraw()
            call.attempts += takeovers
            _note_end(service, call, visit, incoming.caller, error, (arrived_at, submitted_at))


def _check_not_blamed(service: InferenceService, inputs: PreparedInputs) -> None:
    for index, fingerprint in enumerate(inputs.fingerprints):
        try:
            service.dispatcher.check_not_blamed(fingerprint)
        except RequestError as error:
            raise about_input(inputs, index, error) from None


def _follow_generation(service: InferenceService, call: PoolingCall, visit: Visit) -> None:
    """The client has seen nothing yet, so a call whose generation has failed can always go to the next."""
    if not service.gate.has_ended(call.model.generation) and not service.view.abort_reason:
        return
    if successor := None if service.view.abort_reason else service.successor(visit, call.model):
        service.gate.let_in(visit, successor.generation)
        call.move_to(successor)
    else:
        call.fail(service.why_gone(visit))


def _note_end(
    service: InferenceService,
    call: PoolingCall,
    visit: Visit,
    caller: Caller,
    error: RequestError | None,
    times: tuple[float, float],
) -> None:
    """Gives the call its duration, its trace and its line in the log. `times` are its arrival and its submission."""
    arrived_at, submitted_at = times
    inputs = call.inputs
    outcome = visit.outcome(error)
    seconds = time.monotonic() - arrived_at
    fields: dict[str, object] = {"request_id": inputs.id}
    if service.config.serves_several:
        fields["model"] = inputs.model_name
    fields |= caller.log_fields
    attributes: dict[str, str | int] = {
        "gen_ai.response.id": inputs.id,
        "gen_ai.response.model": inputs.model_name,
        "gen_ai.usage.input_tokens": inputs.tokens,
        "launcher.inputs": len(inputs.submits),
    }
    events = [("submitted", submitted_at)]
    if trace_id := service.tracing.record_span(str(visit.task), attributes, arrived_at, events, caller, outcome):
        fields["trace_id"] = trace_id
    fields |= {"inputs": len(inputs.submits), "prompt_tokens": inputs.tokens, "completion_tokens": 0}
    fields["attempts"] = call.attempts
    visit.note_end(error, seconds, fields)
