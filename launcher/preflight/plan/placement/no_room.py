"""Explains why a model does not fit beside the others, and how to make room."""

from collections.abc import Collection, Iterator

from launcher.errors import StartError
from launcher.preflight.plan.make import plan_alone
from launcher.preflight.plan.placement.applicant import Applicant, Berth
from launcher.preflight.plan.placement.ledger import CPU, Ledger
from launcher.preflight.plan.settings import given_or
from launcher.wording import size


def no_room(applicant: Applicant, ledger: Ledger, running: Collection[str]) -> StartError:
    """`ledger` has the others' claims at their smallest. Those of the `running` models cannot shrink."""
    builder = applicant.builder
    try:
        replica = plan_alone(builder.for_a_trial()).replicas[0]
    except StartError as even_alone:
        return even_alone
    gpus = [gpu for gpu in builder.gpus if gpu.uuid in replica.devices]
    berth = Berth(applicant, replica, gpus, builder.least_cache_tokens)
    device, figures = _on_gpus(berth, ledger) if gpus else _on_the_cpu(berth, ledger)

    neighbours = ledger.by_model(device, on_demand=False)
    if not applicant.on_demand:
        neighbours.update(dict(ledger.by_model(device, on_demand=True).most_common(1)))
    if neighbours:
        figures += " beside " + ", ".join(f"{name} ({size(taken)})" for name, taken in neighbours.most_common())
    advice = _advice(applicant, ledger, device, [name for name in neighbours if name in running])
    return StartError(". ".join([f"the model does not fit beside the others: {figures}", *advice]))


def _on_gpus(berth: Berth, ledger: Ledger) -> tuple[str, str]:
    """Does the sum for the worst of the cards that the model would need."""
    applicant = berth.applicant
    builder = applicant.builder
    rooms = {gpu.uuid: ledger.room(gpu.uuid, on_demand=applicant.on_demand) for gpu in builder.gpus}
    count = len(berth.gpus) * given_or(builder.config.shards.replicas, 1)
    gpu = sorted(builder.gpus, key=lambda gpu: -rooms[gpu.uuid])[count - 1]
    tokens = berth.packed_tokens
    needs = berth.needs.costliest(tokens)
    where = "on a GPU" if count == 1 else f"on each of {count} GPUs"
    left = f"has {size(rooms[gpu.uuid])} of {size(ledger.capacity[gpu.uuid])} left"
    if gpu.uuid in ledger.exclusive:
        left = "is in the compute mode Exclusive Process, and takes no process"
    return gpu.uuid, (
        f"{where} it needs {size(needs.weights)} of weights + {size(needs.workspace)} of workspace + "
        f"{size(needs.cache.bytes_for(tokens))} to cache {tokens} tokens = {size(berth.claim.size)}, but {gpu} {left}"
    )


def _on_the_cpu(berth: Berth, ledger: Ledger) -> tuple[str, str]:
    shards = len(berth.claim.devices)
    room = ledger.room(CPU, on_demand=berth.applicant.on_demand)
    return CPU, (
        f"it needs {size(berth.claim.size * shards)} of host memory, with {size(berth.host_weights * shards)} of "
        f"weights and a cache of {berth.packed_tokens} tokens, but {size(room)} of {size(ledger.capacity[CPU])} is left"
    )


def _advice(applicant: Applicant, ledger: Ledger, device: str, running: Collection[str]) -> Iterator[str]:
    if device in ledger.exclusive:
        yield "To share the card, run nvidia-smi -c DEFAULT"
    elif running:
        yield (
            f"A reload leaves running models their memory: lower shards.cache_tokens or shards.replicas for "
            f"{' or '.join(running)} in the same reload, or restart the launcher, which divides the memory anew"
        )
    always_loaded = list(ledger.by_model(device, on_demand=False))
    if not applicant.on_demand:
        always_loaded.append(applicant.name)
    if always_loaded:
        yield f'The models would take turns with load = "demand" for {", ".join(always_loaded)}'
    yield "A model gets smaller with model.quantize, or with a lower model.max_context or shards.cache_tokens"
