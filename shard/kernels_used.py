"""Works out what a native model will ask of its back end, so that the self-test can run just that."""

from dataclasses import replace

import torch

from shard.architecture.catalog import Catalog
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.delta_net import DeltaNetSpec
from shard.architecture.layers.mixture import MixtureSpec
from shard.architecture.layers.mlp import MlpSpec
from shard.architecture.sharding import RankShare
from shard.architecture.tensors import matrices_of, parameter_table
from shard.formats.base import PackedFormat
from shard.models.layers.attention import attention_kernel
from shard.models.layers.binder import make_rotary_table
from shard.models.layers.latent_attention import latent_kernel
from shard_kernels.experts.definition import Router
from shard_kernels.interface import Attention, Norm
from shard_kernels.packed.scheme import Scheme
from shard_kernels.self_test import DeltaNetUsed, ExpertsUsed, KernelsUsed

_PRESENT = torch.empty(0)  # the self-test draws its own weights


def kernels_used(catalog: Catalog, share: RankShare) -> KernelsUsed:
    spec = catalog.spec
    parts = spec.parts
    # Layers that read another's cache are alike, whichever layer that is.
    attentions = dict.fromkeys(
        each if each.reads_layer is None else replace(each, reads_layer=0) for each in spec.attentions
    )
    latents = [latent_kernel(each, share, make_rotary_table(each.rope, 1)) for each in spec.latent_attentions]
    dense_schemes, expert_schemes = _schemes_used(catalog, share)
    experts = [ExpertsUsed(each.activation, scheme, each.bias) for each in spec.mixtures for scheme in expert_schemes]
    return KernelsUsed(
        attentions=[_attention(each, share, spec.norm.eps) for each in attentions] + latents,
        activations={part.activation for part in parts if isinstance(part, MlpSpec)},
        schemes=[scheme for scheme in dense_schemes if scheme],
        routers=[_router(each) for each in spec.mixtures],
        experts=list(dict.fromkeys(experts)),
        delta_nets=[
            DeltaNetUsed(part.key_dim, part.value_dim, part.taps) for part in parts if isinstance(part, DeltaNetSpec)
        ],
        head_linear=bool(latents),
    )


def _attention(spec: AttentionSpec, share: RankShare, eps: float) -> Attention:
    norm = Norm(_PRESENT, None, eps, centered=False)
    rotary = make_rotary_table(spec.rope, 1) if spec.rope else None  # the self-test reads only its width
    return replace(
        attention_kernel(spec, share, rotary),
        query_norm=norm if spec.names.query_norm else None,
        key_norm=norm if spec.names.key_norm else None,
        value_norm=norm if spec.normalizes_values else None,
        sinks=_PRESENT if spec.names.sinks else None,
    )


def _router(spec: MixtureSpec) -> Router:
    routing = spec.routing
    return Router(
        weight=torch.empty(spec.experts, 0),
        top_k=routing.top_k,
        bias=_PRESENT if routing.bias else None,
        scoring=routing.scoring,
        choice_bias=_PRESENT if spec.names.choice_bias else None,
        groups=routing.groups,
        top_groups=routing.top_groups,
        renormalizes=routing.renormalizes,
        scales=_PRESENT if spec.names.expert_scales or routing.scale != 1 else None,
    )


def _schemes_used(catalog: Catalog, share: RankShare) -> tuple[list[Scheme | None], list[Scheme | None]]:
    """Those of the other matrices, and those of the experts. None stands for floats."""
    expert_modules = {f".{each.names.experts}." for each in catalog.spec.mixtures}
    dense: list[Scheme | None] = []
    of_experts: list[Scheme | None] = []
    for matrix in matrices_of(parameter_table(catalog.spec, share)):
        weight_format = catalog.format_of(matrix)
        scheme = weight_format.packed_scheme(matrix) if isinstance(weight_format, PackedFormat) else None
        if any(module in matrix.module for module in expert_modules):
            of_experts.append(scheme)
        else:
            dense.append(scheme)
    return list(dict.fromkeys(dense)), list(dict.fromkeys(of_experts))
