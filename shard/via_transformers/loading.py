"""Hands the weights to transformers, and puts the model that it builds on the fastest route that is right."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

from torch.overrides import TorchFunctionMode

from shard.architecture.catalog import read_all
from shard.models.mapped_files import WeightFiles
from shard.models.model import Model
from shard.via_transformers.architecture import Architecture, find_architecture, unsupported
from shard.via_transformers.arithmetic import ModelWidening
from shard.via_transformers.own_cache import Feeding, OwnCacheModel
from shard.via_transformers.paged import PagedModel
from shard.via_transformers.saved_names import find_layouts
from shard.via_transformers.sequences import SequenceRunner
from shard.via_transformers.survey import survey
from shard.via_transformers.trial import Trial
from shard.via_transformers.weights import Weights
from shard_kernels.interface import Backend, BackendSettings
from shard_kernels.self_test import KernelsUsed
from shard_proto.progress import Phase, Progress

log = logging.getLogger(__name__)

_MOST_MISSING_SHOWN = 20


def load_via_transformers(
    config_json: Mapping[str, Any],
    files: WeightFiles,
    backend: Backend,
    progress: Progress,
    run_self_test: Callable[[KernelsUsed], None],
) -> Model:
    settings = backend.settings
    architecture = find_architecture(config_json)
    with EveryCallIsProgress(progress):
        without_weights = architecture.build_without_weights()
        layouts = find_layouts(without_weights)
        found = survey(without_weights)

    weights = Weights(layouts.match(read_all(files.paths), config_json).sources, files, settings, progress)
    progress.enter(Phase.LOADING, weights.stored_bytes)
    with EveryCallIsProgress(progress):
        module = load_module(architecture, weights.state_dict(layouts), settings)

    progress.enter(Phase.SELF_TEST)
    # This comes before the trial, so that a wrong kernel is not blamed on the model.
    run_self_test(KernelsUsed(list(set(found.attentions)), ["silu"]))
    has_narrower_weights = settings.weight_dtype != settings.dtype
    runner = SequenceRunner(module, ModelWidening(module, backend) if has_narrower_weights else nullcontext())
    with EveryCallIsProgress(progress):
        trial = Trial(runner, settings)
        if found.attentions:
            paged = PagedModel(runner, found.attentions, backend)
            flaw = paged.take_over_attention(trial)
            if not flaw:
                return paged
            log.warning("the model keeps its own cache, without batching or a prefix cache: with pages %s", flaw)
        model = OwnCacheModel(runner, found.own_caches, progress.advance)
        model.choose_feeding(trial)
    if model.feeding is not Feeding.CHUNKS:
        log.warning("each sequence is computed %s", model.feeding.value)
    return model


def load_module(
    architecture: Architecture,
    state: dict[str, Any],
    settings: BackendSettings,
    attention: str = "eager",  # the others may leave out a model's soft cap or its sinks
    unused: Collection[str] = (),
) -> Any:
    # Only the eager experts multiply through `linear`, which is what Widening sends to the back end.
    is_widened = settings.weight_dtype != settings.dtype
    experts = {"experts_implementation": "eager"} if is_widened or settings.device.type == "cpu" else {}
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # one tensor at a time, and on the thread whose progress counts
    module, report = architecture.model_class.from_pretrained(
        None,
        config=architecture.config,
        state_dict=state,
        dtype=settings.dtype,
        device_map=settings.device,
        attn_implementation=attention,
        output_loading_info=True,
        **experts,
    )
    if missing := sorted(set(report["missing_keys"]).difference(unused)):
        raise unsupported(f"transformers found no weights for {', '.join(missing[:_MOST_MISSING_SHOWN])}")
    return module.eval()


class EveryCallIsProgress(TorchFunctionMode):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._progress.advance()
        return func(*args, **(kwargs or {}))
