"""The one decoder. A ModelSpec says which parts it has, a back end computes them, and a group joins the ranks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shard.architecture.cache import KvCacheSpec
from shard.architecture.sharding import RankShare, rank_shares
from shard.architecture.spec import ModelSpec, Rope
from shard.models.adapters import Adapters
from shard.models.loader import Loader
from shard.models.model import Model
from shard.models.step import Step
from shard.parallel.group import RankGroup
from shard_kernels.interface import Attention, AttentionOp, Backend, LinearOp, Norm, NormOp


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: NormOp
    qkv: LinearOp
    attention: AttentionOp
    output: LinearOp
    attention_post_norm: NormOp | None
    mlp_norm: NormOp
    up: LinearOp
    down: LinearOp
    mlp_post_norm: NormOp | None


class Decoder(Model):
    def __init__(
        self, spec: ModelSpec, share: RankShare, weights: Loader, backend: Backend, group: RankGroup, max_context: int
    ) -> None:
        self.spec, self._share, self._group, self._dtype = spec, share, group, backend.settings.dtype
        self._vocab_parts = [len(each.vocab) for each in rank_shares(spec, group.size)]
        self.caches = [KvCacheSpec(len(share.kv_heads), spec.head_dim)] * spec.layers
        self._adapters = Adapters(backend) if spec.vision and spec.vision.adapter_rank else None
        parts = _Parts(spec, weights, backend, self._adapters)
        attention = describe_attention(spec, share, max_context, backend.settings.device)
        self._embedding = weights["embedding.weight"]
        self._positions = weights["positions.weight"] if spec.names.positions else None
        self.layers = [parts.layer(index, attention) for index in range(spec.layers)]
        self._final_norm = backend.norm(parts.norm("final_norm"))
        self._head = backend.linear(
            weights.linear(["embedding"], self._embedding) if spec.tied else weights.linear(["head"])
        )

    def allocate(self, pages: int) -> None:
        for layer in self.layers:
            layer.attention.allocate(pages)

    def forward(self, step: Step) -> Tensor | None:
        tokens, positions, wanted, images = step.tokens, step.positions, step.logit_rows, step.images
        all_reduce, last = self._group.all_reduce, self.layers[-1]
        reductions = 1 + 2 * len(self.layers)
        x, delta, adapters = self._embed(tokens, positions), None, self._adapters
        if images:
            x.index_copy_(0, images.rows, images.embeddings)
        if adapters:
            adapters.mask = (
                x.new_zeros(len(x), 1, dtype=torch.bool).index_fill_(0, images.rows, True) if images else None
            )
        for layer in self.layers:
            attended = layer.attention(layer.qkv(layer.attention_norm(x, delta)), step.attention_metadata)
            if layer is last and wanted is not None:  # the cache is complete, so the other rows are done
                if not len(wanted):
                    self._group.confirm(reductions - 2)
                    return None
                x, attended = x[wanted], attended[wanted]
                if adapters and adapters.mask is not None:
                    adapters.mask = adapters.mask[wanted]
            delta = all_reduce(layer.output(attended))
            if layer.attention_post_norm:
                delta = layer.attention_post_norm(delta, None)
            delta = all_reduce(layer.down(layer.up(layer.mlp_norm(x, delta))))
            if layer.mlp_post_norm:
                delta = layer.mlp_post_norm(delta, None)
            step.layer_done()
        self._group.confirm(reductions)
        logits = self._group.gather_columns(self._head(self._final_norm(x, delta)), self._vocab_parts)
        if logits is None:
            return None
        cap = self.spec.logit_softcap
        return (logits.float() / cap).tanh_().mul_(cap) if cap else logits.float()

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self._group.size == 1:
            x = self._embedding.index_select(0, tokens).to(self._dtype)
        else:
            local = tokens - self._share.vocab.start
            own = local.clamp(0, len(self._embedding) - 1)
            x = self._embedding.index_select(0, own).to(self._dtype)
            x = self._group.all_reduce(x.masked_fill_((own != local)[:, None], 0))
        if self.spec.embedding_scale != 1:
            x *= self.spec.embedding_scale
        if self._positions is not None:
            x += self._positions.index_select(0, positions)
        return x


def describe_attention(spec: ModelSpec, share: RankShare, max_context: int, device: torch.device) -> Attention:
    """What all layers' attention has in common."""
    return Attention(
        heads=len(share.heads),
        kv_heads=len(share.kv_heads),
        head_dim=spec.head_dim,
        scale=spec.attention_scale or spec.head_dim**-0.5,
        window=max(spec.windows),
        softcap=spec.attention_softcap,
        rotary=_rotary_table(spec.rope, max_context).to(device) if spec.rope else None,
    )


def _rotary_table(rope: Rope, positions: int) -> Tensor:
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(rope.frequencies))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.magnitude)


@dataclass(frozen=True)
class _Parts:
    """Binds weights to the back end's operations."""

    spec: ModelSpec
    weights: Loader
    backend: Backend
    adapters: Adapters | None

    def norm(self, key: str) -> Norm:
        spec = self.spec
        bias = self.weights[f"{key}.bias"] if spec.layer_norm else None
        return Norm(self.weights[f"{key}.weight"].float() + spec.norm_offset, bias, spec.norm_eps, spec.layer_norm)

    def layer(self, index: int, attention: Attention) -> Layer:
        spec, weights, backend = self.spec, self.weights, self.backend

        def linear(*keys: str, activation: str | None = None, gated: bool = False) -> LinearOp:
            names = [f"{index}.{key}" for key in keys]
            base = replace(weights.linear(names), activation=activation, gated=gated)
            if not self.adapters:
                return backend.linear(base)
            return self.adapters.linear(base, [(weights[f"{name}.narrow"], weights[f"{name}.widen"]) for name in names])

        def optional(key: str) -> Norm | None:
            return self.norm(f"{index}.{key}") if getattr(spec.names, key) else None

        attention = replace(
            attention, window=spec.windows[index], query_norm=optional("query_norm"), key_norm=optional("key_norm")
        )
        after_attention, after_mlp = optional("attention_post_norm"), optional("mlp_post_norm")
        return Layer(
            attention_norm=backend.norm(self.norm(f"{index}.attention_norm")),
            qkv=linear("query", "key", "value"),
            attention=backend.attention(attention),
            output=linear("output"),
            attention_post_norm=backend.norm(after_attention) if after_attention else None,
            mlp_norm=backend.norm(self.norm(f"{index}.mlp_norm")),
            up=linear(*(("gate", "up") if spec.gated else ("up",)), activation=spec.activation, gated=spec.gated),
            down=linear("down"),
            mlp_post_norm=backend.norm(after_mlp) if after_mlp else None,
        )
