"""The table of a vision tower's parameters: each by its name in shard.vision.modules, with where a family keeps it.

Ranks divide the tower by whole layers. The first rank also has the embeddings, and the last one the projector.
"""

from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec
from shard.architecture.vision.spec import VisionSpec
from shard.formats.slices import TensorSlice

PREFIX = "vision."  # sets these apart from the decoder's parameters

_Table = dict[str, TensorSlice]

_ROOTS = {
    "idefics3": "model.vision_model.",
    "smolvlm": "model.vision_model.",
    "internvl": "vision_tower.",
    "internvl_chat": "vision_model.",
    "xcomposer": "vit.vision_tower.vision_model.",
}
# From transformers' names for InternVL to those of the published checkpoints.
_PUBLISHED_INTERNVL = {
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
_COLOR_CHANNELS = 3


def vision_slices(spec: ModelSpec, share: RankShare) -> _Table:
    tower = spec.vision
    if tower is None:
        return {}
    root = _ROOTS[tower.kind]
    layers = "layer" if tower.kind == "internvl" else "layers"

    table: _Table = {}
    if share.is_first:
        table |= _embeddings(tower, root)
    for index in share.items(tower.layers):
        layer = _layer(tower, f"{root}encoder.{layers}.{index}.")
        table |= {f"layers.{index}.{key}": entry for key, entry in layer.items()}
    if share.is_last:
        table |= _projector(tower, root, spec.hidden_size)
    return {PREFIX + key: entry for key, entry in table.items()}


def _norm(key: str, module: str, width: int, *, bias: bool = True) -> _Table:
    table = {f"{key}.weight": TensorSlice.whole(f"{module}.weight", width)}
    if bias:
        table[f"{key}.bias"] = TensorSlice.whole(f"{module}.bias", width)
    return table


def _linear(
    key: str, module: str, outputs: int, inputs: int, *, bias: bool = True, rows: range | None = None
) -> _Table:
    own = (rows or range(outputs),)
    table = {f"{key}.weight": TensorSlice(f"{module}.weight", (outputs, inputs), own, range(inputs))}
    if bias:
        table[f"{key}.bias"] = TensorSlice(f"{module}.bias", (outputs,), own)
    return table


def _stored_name(tower: VisionSpec, key: str) -> str:
    return _PUBLISHED_INTERNVL.get(key, key) if tower.kind == "internvl_chat" else key


def _embeddings(tower: VisionSpec, root: str) -> _Table:
    width = tower.hidden_size
    positions = tower.positions(tower.image_size)
    table: _Table = {}

    def add(key: str, suffix: str, *shape: int) -> None:
        stored = f"{root}embeddings.{_stored_name(tower, key)}{suffix}"
        table[f"embeddings.{key}{suffix}"] = TensorSlice.whole(stored, *shape)

    if tower.is_internvl:
        convolution = "patch_embeddings.projection"
        add("cls_token", "", 1, 1, width)
        add("position_embeddings", "", 1, positions, width)
    else:
        convolution = "patch_embedding"
        add("position_embedding", ".weight", positions, width)
    add(convolution, ".weight", width, _COLOR_CHANNELS, tower.patch_size, tower.patch_size)
    if tower.kind == "xcomposer":
        add("class_embedding", "", width)
        table |= _norm("first_norm", f"{root}pre_layrnorm", width)  # CLIP's own spelling
    else:
        add(convolution, ".bias", width)
    return table


def _layer(tower: VisionSpec, prefix: str) -> _Table:
    width = tower.hidden_size
    if tower.is_internvl:
        norms = ("layernorm_before", "layernorm_after")
        attention = "attention"
        output = "attention.projection_layer"
    else:
        norms = ("layer_norm1", "layer_norm2")
        attention = "self_attn"
        output = "self_attn.out_proj"

    def module(key: str) -> str:
        return prefix + _stored_name(tower, key)

    table: _Table = {}
    for key in norms:
        table |= _norm(key, module(key), width, bias=not tower.rms_norm)
    if tower.qk_norm:
        for key in ("attention.q_norm", "attention.k_norm"):
            table |= _norm(key, module(key), width, bias=False)
    if tower.is_internvl:
        for key in ("lambda_1", "lambda_2"):  # the scales of the two residual branches
            table[key] = TensorSlice.whole(module(key), width)
    for index, projection in enumerate(("q_proj", "k_proj", "v_proj")):
        key = f"{attention}.{projection}"
        if tower.kind == "internvl_chat":  # it stacks the three in one matrix
            rows = range(index * width, (index + 1) * width)
            table |= _linear(key, f"{prefix}attn.qkv", 3 * width, width, bias=tower.qkv_bias, rows=rows)
        else:
            table |= _linear(key, module(key), width, width, bias=tower.qkv_bias)
    table |= _linear(output, module(output), width, width)
    table |= _linear("mlp.fc1", module("mlp.fc1"), tower.mlp_size, width)
    table |= _linear("mlp.fc2", module("mlp.fc2"), width, tower.mlp_size)
    return table


def _projector(tower: VisionSpec, root: str, decoder_width: int) -> _Table:
    block_width = tower.hidden_size * tower.block**2
    table: _Table = {}
    if tower.final_norm:
        name = "layernorm" if tower.kind == "internvl" else "post_layernorm"
        table |= _norm("final_norm", root + name, tower.hidden_size)

    match tower.kind:
        case "idefics3" | "smolvlm":
            module = "model.connector.modality_projection.proj"
            return table | _linear("projector", module, decoder_width, block_width, bias=False)
        case "xcomposer":
            table["row_end"] = TensorSlice.whole("plora_sub_GN", 1, 1, 1, block_width)
            table["overview_end"] = TensorSlice.whole("plora_glb_GN", 1, 1, block_width)
            first = "vision_proj.0"
            second = "vision_proj.2"
        case "internvl":
            table |= _norm("projector.0", "multi_modal_projector.layer_norm", block_width)
            first = "multi_modal_projector.linear_1"
            second = "multi_modal_projector.linear_2"
        case "internvl_chat":
            table |= _norm("projector.0", "mlp1.0", block_width)
            first = "mlp1.1"
            second = "mlp1.3"
    table |= _linear("projector.1", first, decoder_width, block_width)
    table |= _linear("projector.3", second, decoder_width, decoder_width)
    return table
