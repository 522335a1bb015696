"""A model that transformers computes. It cannot be told where an input ends, so only equal lengths run together."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any

import numpy
import torch
from torch import Tensor

from shard.architecture.catalog import read_all
from shard.architecture.pooling import PoolingSpec
from shard.engine.sequence import SequenceState
from shard.models.mapped_files import WeightFiles
from shard.pooling.encoder import second_segment
from shard.via_transformers.architecture import layers_of
from shard.via_transformers.encoder import find_encoder, layouts_of, unused_tensors
from shard.via_transformers.loading import EveryCallIsProgress, load_module
from shard.via_transformers.weights import Weights
from shard_kernels.interface import BackendSettings
from shard_kernels.transfer import upload_array
from shard_proto.progress import Phase, Progress


class TransformersEncoder:
    """It keeps nothing of a batch, so all lanes share it."""

    def __init__(
        self,
        pooling: PoolingSpec,
        config_json: Mapping[str, Any],
        settings: BackendSettings,
        files: WeightFiles,
        progress: Progress,
        layer_done: Callable[[], None],
    ) -> None:
        self._output = pooling.output
        self._device = settings.device
        architecture = find_encoder(config_json, pooling.output)
        with EveryCallIsProgress(progress):
            without_weights = architecture.build_without_weights()
            layouts = layouts_of(without_weights, pooling.output)
        sources = layouts.match(read_all(pooling.model_files(files.paths)), config_json).sources
        weights = Weights(sources, files, settings, progress)
        progress.enter(Phase.LOADING, weights.stored_bytes)
        config = architecture.config.get_text_config()
        attention = "sdpa" if without_weights._supports_sdpa and not _caps_scores(config) else "eager"
        with EveryCallIsProgress(progress):
            unused = unused_tensors(without_weights, pooling.output)
            self._module = load_module(architecture, weights.state_dict(layouts), settings, attention, unused)
        # On a CPU, even one layer of a large model takes too long for a long input.
        products = [each for each in self._module.modules() if isinstance(each, torch.nn.Linear)]
        for part in {*layers_of(self._module), *(products if settings.device.type == "cpu" else ())}:
            part.register_forward_hook(lambda *_: layer_done())

        parameters = signature(self._module.forward).parameters
        self._has_types = "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1
        self._options = {
            key: value for key, value in (("use_cache", False), ("logits_to_keep", 1)) if key in parameters
        }
        # Without a padding token, a decoder's classifier refuses a batch.
        self._runs_alone = pooling.output == "score" and getattr(config, "pad_token_id", None) is None

    def __call__(self, batch: Sequence[SequenceState], wanted: Sequence[range]) -> Tensor:
        """As `Encoder`. A score, or the last token's logits, is an input's only row."""
        groups: dict[int, list[int]] = {}
        for index, sequence in enumerate(batch):
            groups.setdefault(index if self._runs_alone else len(sequence.tokens), []).append(index)
        rows = {}
        for indices in groups.values():
            for index, result in zip(indices, self._run([batch[index] for index in indices]), strict=True):
                rows[index] = result[wanted[index].start : wanted[index].stop] if self._output == "hidden" else result
        return torch.cat([rows[index] for index in range(len(batch))])

    def _run(self, group: Sequence[SequenceState]) -> Tensor:
        tokens = upload_array(numpy.array([sequence.tokens for sequence in group]), self._device)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self._has_types:
            types = numpy.arange(tokens.shape[1]) >= numpy.array([*map(second_segment, group)])[:, None]
            inputs["token_type_ids"] = upload_array(types.astype(numpy.int64), self._device)
        outputs = self._module(**inputs, **self._options, return_dict=True)
        result: Tensor = outputs.last_hidden_state if self._output == "hidden" else outputs.logits
        if self._output == "hidden":
            return result
        return result[:, None] if self._output == "score" else result[:, -1:]


def _caps_scores(config: Any) -> bool:
    """Only the eager attention does that."""
    return bool(getattr(config, "attn_logit_softcapping", None))
