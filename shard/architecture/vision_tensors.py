"""The table of a vision tower's parameters: each by its name in shard.vision.modules, with where a family keeps it.

The first rank has the embeddings, and the last one the projector.
"""

from collections.abc import Iterator

from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec, VisionSpec
from shard.architecture.tensor_slice import TensorSlice

PREFIX = "vision."
_Entries = Iterator[tuple[str, TensorSlice]]
_ROOTS = {
    "idefics3": "model.vision_model.",
    "smolvlm": "model.vision_model.",
    "internvl": "vision_tower.",
    "internvl_chat": "vision_model.",
    "xcomposer": "vit.vision_tower.vision_model.",
}
# transformers' names for InternVL, and the published ones.
_PUBLISHED = {
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "lambda_1": "ls1",
    "lambda_2": "ls2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.q_norm": "attn.q_norm",
    "attention.k_norm": "attn.k_norm",
    "attention.projection_layer": "attn.proj",
}


def vision_slices(spec: ModelSpec, share: RankShare) -> dict[str, TensorSlice]:
    if not (tower := spec.vision):
        return {}
    root = _ROOTS[tower.kind]
    found: dict[str, TensorSlice] = {}
    if share.rank == 0:
        found |= dict(_embeddings(tower, root))
    for index in share.tower:
        layer = f"{root}encoder.{'layer' if tower.kind == 'internvl' else 'layers'}.{index}."
        found |= {f"layers.{index}.{key}": cut for key, cut in _layer(tower, layer)}
    if share.is_last:
        found |= dict(_projector(tower, root, spec.hidden_size))
    return {PREFIX + key: cut for key, cut in found.items()}


def _whole(name: str, *shape: int) -> TensorSlice:
    return TensorSlice(name, shape, (range(shape[0]),))


def _norm(key: str, name: str, width: int, *, bias: bool = True) -> _Entries:
    for suffix in ("weight", "bias")[: 1 + bias]:
        yield f"{key}.{suffix}", _whole(f"{name}.{suffix}", width)


def _linear(
    key: str, name: str, outputs: int, inputs: int, *, bias: bool = True, rows: range | None = None
) -> _Entries:
    own = (rows or range(outputs),)
    yield f"{key}.weight", TensorSlice(f"{name}.weight", (outputs, inputs), own, range(inputs))
    if bias:
        yield f"{key}.bias", TensorSlice(f"{name}.bias", (outputs,), own)


def _stored(tower: VisionSpec, key: str) -> str:
    return _PUBLISHED.get(key, key) if tower.kind == "internvl_chat" else key


def _embeddings(tower: VisionSpec, root: str) -> _Entries:
    width, positions = tower.hidden_size, (tower.image_size // tower.patch_size) ** 2 + tower.has_class_token
    shapes: dict[tuple[str, str], tuple[int, ...]]
    if tower.kind.startswith("internvl"):
        patches = "patch_embeddings.projection"
        shapes = {("cls_token", ""): (1, 1, width), ("position_embeddings", ""): (1, positions, width)}
    else:
        patches, shapes = "patch_embedding", {("position_embedding", ".weight"): (positions, width)}
    shapes[patches, ".weight"] = width, 3, tower.patch_size, tower.patch_size
    shapes[("class_embedding", "") if tower.kind == "xcomposer" else (patches, ".bias")] = (width,)
    for (key, suffix), shape in shapes.items():
        yield f"embeddings.{key}{suffix}", _whole(f"{root}embeddings.{_stored(tower, key)}{suffix}", *shape)
    if tower.kind == "xcomposer":
        yield from _norm("first_norm", f"{root}pre_layrnorm", width)


def _layer(tower: VisionSpec, prefix: str) -> _Entries:
    width, is_internvl = tower.hidden_size, tower.kind.startswith("internvl")
    attention, output = ("attention", "projection_layer") if is_internvl else ("self_attn", "out_proj")

    def named(key: str) -> tuple[str, str]:
        return key, prefix + _stored(tower, key)

    for key in ("layernorm_before", "layernorm_after") if is_internvl else ("layer_norm1", "layer_norm2"):
        yield from _norm(*named(key), width, bias=not tower.rms_norm)
    for key in ("attention.q_norm", "attention.k_norm") * tower.qk_norm:
        yield from _norm(*named(key), width, bias=False)
    for key in ("lambda_1", "lambda_2") * is_internvl:
        yield key, _whole(named(key)[1], width)
    for index, key in enumerate(f"{attention}.{letter}_proj" for letter in "qkv"):
        if tower.kind == "internvl_chat":
            rows = range(index * width, (index + 1) * width)
            yield from _linear(key, f"{prefix}attn.qkv", 3 * width, width, bias=tower.qkv_bias, rows=rows)
        else:
            yield from _linear(*named(key), width, width, bias=tower.qkv_bias)
    yield from _linear(*named(f"{attention}.{output}"), width, width)
    yield from _linear(*named("mlp.fc1"), tower.mlp_size, width)
    yield from _linear(*named("mlp.fc2"), width, tower.mlp_size)


def _projector(tower: VisionSpec, root: str, width: int) -> _Entries:
    merged = tower.hidden_size * tower.block**2
    if tower.final_norm:
        name = "layernorm" if tower.kind == "internvl" else "post_layernorm"
        yield from _norm("final_norm", root + name, tower.hidden_size)
    if not tower.has_class_token:
        yield from _linear("projector", "model.connector.modality_projection.proj", width, merged, bias=False)
        return
    if tower.kind == "xcomposer":
        first, second = "vision_proj.0", "vision_proj.2"
        yield "row_end", _whole("plora_sub_GN", 1, 1, 1, merged)
        yield "overview_end", _whole("plora_glb_GN", 1, 1, merged)
    else:
        native = [f"multi_modal_projector.{name}" for name in ("layer_norm", "linear_1", "linear_2")]
        norm, first, second = native if tower.kind == "internvl" else ("mlp1.0", "mlp1.1", "mlp1.3")
        yield from _norm("projector.0", norm, merged)
    yield from _linear("projector.1", first, width, merged)
    yield from _linear("projector.3", second, width, width)
