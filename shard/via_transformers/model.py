"""A transformers model that takes a step's tokens as one row, and whose attention is ours."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from shard.architecture.cache import KvCacheSpec
from shard.architecture.catalog import read_all
from shard.batch import Span
from shard.checkpoint.renaming import unwrapped
from shard.checkpoint.stored import ITEM_SIZES
from shard.models.mapped_files import WeightFiles
from shard.models.model import Model
from shard.models.step import Step
from shard.models.widening import Widening
from shard.via_transformers.architecture import find_class
from shard_kernels.interface import Attention, AttentionOp, Backend
from shard_proto.causes import Cause
from shard_proto.child import EXIT_CONFIG, Fault
from shard_proto.progress import Phase, Progress

_NAME = "shardkeeper"
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}


def load(
    settings: Mapping[str, Any],
    files: WeightFiles,
    backend: Backend,
    progress: Progress,
    prove: Callable[[Attention, str], None],
) -> Model:
    config, model_class = find_class(settings)
    found = read_all(files.paths)
    stored = {
        name: found[key]
        for name, key in unwrapped(found).items()
        if found[key].dtype in ITEM_SIZES and all(found[key].shape)
    }
    state = {name: files.view(each) for name, each in stored.items()}
    progress.enter(Phase.LOADING, sum(tensor.nbytes for tensor in state.values()))
    for name, tensor in state.items():
        files.read_in(stored[name], tensor)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # one tensor at a time, and on the thread whose progress counts
    widened = backend.settings.weight_dtype != backend.settings.dtype
    with _Counting(progress):
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=backend.settings.weight_dtype,
            device_map=backend.settings.device,
            attn_implementation="eager",
            output_loading_info=True,
            **({"experts_implementation": "eager"} if widened else {}),
        )
    if missing := sorted(report["missing_keys"]):
        raise _unsupported(f"transformers found no weights for {', '.join(missing[:20])}")
    progress.enter(Phase.SELF_TEST)
    foreign = ForeignModel(model.eval(), backend, Widening(model, backend) if widened else nullcontext())
    foreign.prove(prove)
    return foreign


def _unsupported(reason: str) -> Fault:
    return Fault(Cause.UNSUPPORTED_MODEL, reason, EXIT_CONFIG)


class _Counting(TorchFunctionMode):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._progress.advance()
        return func(*args, **(kwargs or {}))


class ForeignModel(Model):
    def __init__(self, model: Any, backend: Backend, arithmetic: AbstractContextManager[Any]) -> None:
        self._model, self._backend, self._arithmetic = model, backend, arithmetic
        self._layers: list[tuple[Attention, AttentionOp]] = []  # in the order of the calls, found by the first step

    def allocate(self, pages: int) -> None:
        for _, op in self._layers:
            op.allocate(pages)

    def forward(self, step: Step) -> Tensor | None:
        tokens, positions, wanted = step.tokens, step.positions, step.logit_rows
        self._step, self._layer_done, self._calls = step.attention_metadata, step.layer_done, 0
        keeps_all = wanted is None or len(wanted) == len(tokens)
        with self._arithmetic:
            output = self._model(
                tokens[None],
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=0 if keeps_all else wanted,
            )
        logits: Tensor = output.logits[0]
        if wanted is not None and len(logits) == len(tokens):  # some models ignore logits_to_keep
            logits = logits[wanted]
        return logits.float() if len(logits) else None

    def prove(self, prove_kernels: Callable[[Attention, str], None]) -> None:
        """Compares a sequence run in pieces, behind another, with transformers' own attention on all of it.

        That exposes any model that passes information between tokens in some other way.
        """
        device, dtype = self._backend.settings.device, self._backend.settings.dtype
        tokens = torch.arange(10, 18, device=device)
        with self._arithmetic:
            expected = self._model(tokens[None], use_cache=False).logits[0].float()
        transformers.AttentionInterface.register(_NAME, self._attend)
        self._model.set_attn_implementation(_NAME)
        pieces = []
        for start, length in ((0, 5), (5, 2), (7, 1)):
            step = self._backend.begin([Span(0, 2, [0]), Span(start, length, [1])])
            rows = torch.tensor([0, 1, *range(start, start + length)], device=device)
            wanted = torch.arange(2, 2 + length, device=device)
            pieces.append(self.forward(Step(tokens[rows], rows, step, wanted)))
        for spec in {spec for spec, _ in self._layers}:
            prove_kernels(spec, "silu")
        error = (
            torch.cat([piece for piece in pieces if piece is not None]) - expected
        ).abs().max() / expected.abs().max()
        if not error <= _TOLERANCE[dtype]:
            raise _unsupported(f"with a paged cache its logits are off by {float(error):.2g} of the largest")
        self.caches = [KvCacheSpec(spec.kv_heads, spec.head_dim) for spec, _ in self._layers]

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """Takes [1, heads, tokens, dim], as transformers calls it."""
        if self._calls == len(self._layers):
            self._add_layer(module, query, key, value, options)
        spec, op = self._layers[self._calls]
        self._calls += 1
        # Latent attention has narrower values than keys.
        heads = torch.cat([query, key, pad(value, (0, spec.head_dim - value.shape[-1]))], dim=1)
        out = op(heads[0].transpose(0, 1).flatten(1).to(self._backend.settings.dtype).contiguous(), self._step)
        self._layer_done()
        return out.view(1, -1, spec.heads, spec.head_dim)[..., : value.shape[-1]].clone(), None

    def _add_layer(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> None:
        if (
            options.get("s_aux") is not None
            or value.shape[-1] > key.shape[-1]
            or not getattr(module, "is_causal", True)
        ):
            raise _unsupported(f"our kernels cannot compute the attention of {type(module).__name__}")
        text = self._model.config.get_text_config()
        kinds = getattr(text, "layer_types", None)
        slides = not kinds or kinds[getattr(module, "layer_idx", self._calls)] == "sliding_attention"
        # Some models put their window only in the mask, which is not made for us.
        window = options.get("sliding_window", getattr(text, "sliding_window", None) if slides else None)
        dim = query.shape[-1]
        spec = Attention(
            query.shape[1],
            key.shape[1],
            dim,
            options.get("scaling") or dim**-0.5,
            window or 0,
            options.get("softcap") or 0.0,
        )
        self._layers.append((spec, op := self._backend.attention(spec)))
        op.allocate(2)
