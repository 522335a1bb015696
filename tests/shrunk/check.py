"""One config, from its file to its row of the table."""

import enum
import multiprocessing
import signal
import traceback
from dataclasses import dataclass, replace
from functools import partial

import torch
import transformers

from tests.shrunk import checkpoint, comparison, pooling, quantisation, serving, sources
from tests.support.local import preflight

_SECONDS_FOR_A_CONFIG = 600


class Outcome(enum.StrEnum):
    NATIVE = "native"
    TRANSFORMERS = "through transformers"
    REFUSED = "refused"
    NOT_GENERATING = "neither generates, embeds nor reranks"
    UNKNOWN = "unknown to transformers"
    UNCHECKED = "NOT CHECKED"
    WRONG = "WRONG"
    CRASHED = "CRASHED"

    @property
    def is_failure(self):
        return self in (Outcome.UNCHECKED, Outcome.WRONG, Outcome.CRASHED)


@dataclass(frozen=True)
class Options:
    settings: dict
    ranks: int = 1  # for native families
    server: bool = False


@dataclass(frozen=True)
class Row:
    name: str
    model_type: str = "?"
    quantisation: str = "?"
    outcome: Outcome = Outcome.UNCHECKED
    error: float | None = None
    reason: str = ""
    trace: str = ""

    def ended(self, outcome, reason):
        return replace(self, outcome=outcome, reason=" ".join(str(reason).split()))

    def failed(self, outcome, exception):
        row = self.ended(outcome, f"{type(exception).__name__}: {exception}")
        return replace(row, trace="".join(traceback.format_exception(exception)))


def check(source, folder, options):
    """`folder` gets the checkpoint."""
    row = Row(source.name)
    try:
        config, side_file = source.read()
        row = replace(row, model_type=str(config.get("model_type")))
        row = replace(row, quantisation=quantisation.read_method(config, side_file).label)
        model = checkpoint.write(*checkpoint.shrink(config, side_file), folder)
    except sources.Unknown as reason:
        return row.ended(Outcome.UNKNOWN, reason)
    except sources.NotGenerating as reason:
        return row.ended(Outcome.NOT_GENERATING, reason)
    except sources.Unusable as reason:
        return row.ended(Outcome.UNCHECKED, reason)
    except Exception as exception:
        return row.failed(Outcome.UNCHECKED, exception)
    try:
        return serve(row, folder, model, options)
    except comparison.OracleFailed as exception:
        return row.failed(Outcome.UNCHECKED, exception)
    except Exception as exception:
        return row.failed(Outcome.CRASHED, exception)


def serve(row, folder, model, options):
    """Compares the checkpoint in `folder` with transformers' `model`."""
    settings = serving.SETTINGS | options.settings
    if not model.can_generate():  # RoBERTa takes fewer tokens than it has positions
        settings["model.max_context"] = options.settings.get("model.max_context", "auto")
    checked = preflight(folder, settings)
    is_native = not checked.problems and not checked.plan.via_transformers
    is_pooled = checked.plan.model.HasField("pooling")
    if is_native and options.ranks > 1 and not is_pooled:
        settings["shards.tensor_parallel"] = options.ranks
        checked = preflight(folder, settings)
    if checked.problems:
        return row.ended(Outcome.REFUSED, "; ".join(checked.problems))

    if is_pooled:
        row = replace(row, error=pooling.error(model, folder, settings, checked))
    else:
        way = serving.through_launcher if options.server else partial(serving.in_process, checked=checked)
        with way(folder, settings) as answer:
            row = replace(row, error=comparison.error(model, answer))
    route = Outcome.NATIVE if is_native else Outcome.TRANSFORMERS
    if row.error > comparison.TOLERANCE:
        return row.ended(Outcome.WRONG, f"{route}; the tolerance is {comparison.TOLERANCE:g}")
    return replace(row, outcome=route)


def check_apart(source, folder, options):
    """The same in a process of its own, so that even a segmentation fault or a hang ends only this config."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.modeling_utils", "compressed_tensors.compressors"])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_check_and_send, args=(source, folder, options, sender))
    child.start()
    sender.close()
    try:
        if not receiver.poll(_SECONDS_FOR_A_CONFIG):
            return Row(source.name).ended(Outcome.CRASHED, f"no result in {_SECONDS_FOR_A_CONFIG} s")
        return receiver.recv()
    except EOFError:
        child.join()
        cause = signal.Signals(-child.exitcode).name if child.exitcode < 0 else f"exit code {child.exitcode}"
        return Row(source.name).ended(Outcome.CRASHED, f"its process ended with {cause}")
    finally:
        child.kill()
        child.join()
        receiver.close()


def _check_and_send(source, folder, options, sender):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sender.send(check(source, folder, options))
