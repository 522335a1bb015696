"""Hands the mapped weights to transformers, and checks the model that it builds of them."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from shard.architecture.catalog import read_all
from shard.checkpoint.renaming import unwrapped
from shard.checkpoint.stored import FLOAT_TYPES
from shard.models.mapped_files import WeightFiles
from shard.models.model import Model
from shard.models.widening import Widening
from shard.via_transformers.architecture import find_class
from shard.via_transformers.model import TransformersModel, unsupported
from shard_kernels.interface import Backend
from shard_kernels.self_test import KernelsUsed
from shard_proto.progress import Phase, Progress

_MOST_MISSING_SHOWN = 20


def load_via_transformers(
    config_json: Mapping[str, Any],
    files: WeightFiles,
    backend: Backend,
    progress: Progress,
    run_self_test: Callable[[KernelsUsed], None],
) -> Model:
    config, model_class = find_class(config_json)
    state = _read_state(files, progress)
    settings = backend.settings
    has_narrower_weights = settings.weight_dtype != settings.dtype
    # Only the eager experts multiply through `linear`, which is what Widening sends to the back end.
    experts = {"experts_implementation": "eager"} if has_narrower_weights else {}

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # one tensor at a time, and on the thread whose progress counts
    with _EveryCallIsProgress(progress):
        module, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=settings.weight_dtype,
            device_map=settings.device,
            attn_implementation="eager",
            output_loading_info=True,
            **experts,
        )
    if missing := sorted(report["missing_keys"]):
        raise unsupported(f"transformers found no weights for {', '.join(missing[:_MOST_MISSING_SHOWN])}")

    progress.enter(Phase.SELF_TEST)
    arithmetic = Widening(module, backend) if has_narrower_weights else nullcontext()
    model = TransformersModel(module.eval(), backend, arithmetic)
    model.switch_to_paged_attention(run_self_test)
    return model


def _read_state(files: WeightFiles, progress: Progress) -> dict[str, Tensor]:
    """Every float tensor that is not empty, in place in its mapped file."""
    found = read_all(files.paths)
    stored = {name: found[stored_name] for name, stored_name in unwrapped(found).items()}
    stored = {name: each for name, each in stored.items() if each.dtype in FLOAT_TYPES and all(each.shape)}
    state = {name: files.view(each) for name, each in stored.items()}
    progress.enter(Phase.LOADING, sum(tensor.nbytes for tensor in state.values()))
    for name, tensor in state.items():
        files.read_in(stored[name], tensor)
    return state


class _EveryCallIsProgress(TorchFunctionMode):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._progress.advance()
        return func(*args, **(kwargs or {}))
