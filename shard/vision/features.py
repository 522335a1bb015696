"""transformers' own way from an image to its embeddings, in a model from which all other parts are removed."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
import transformers.image_processing_backends  # so that a spare has imported it
from PIL import Image
from torch import Tensor, nn

from shard.architecture.vision.whole import WHOLE_TOWERS


class ImageFeatures:
    """Its weights are placeholders until `assign` is called."""

    def __init__(self, config_json: Mapping[str, Any], processor_settings: Mapping[str, Any]) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        self.family = WHOLE_TOWERS[config_json["model_type"]]
        unquantised = {key: value for key, value in config_json.items() if key != "quantization_config"}
        self.config: Any = transformers.CONFIG_MAPPING[config_json["model_type"]].from_dict(unquantised)
        model_class: Any = transformers.MODEL_MAPPING[type(self.config)]
        with torch.device("meta"):
            self.model = model_class._from_config(self.config, dtype=torch.float32, attn_implementation="sdpa")
        for name, _ in list(self.model.named_children()):
            if name not in self.family.modules:
                setattr(self.model, name, None)
        self.model.requires_grad_(False).eval()
        if config_json["model_type"] == "mistral3":
            self.model.multi_modal_projector.register_forward_hook(_keep_a_single_token)
        self._input_names = inspect.signature(self.model.get_image_features).parameters.keys()

        self.processor = getattr(transformers, self.family.processor).from_dict(dict(processor_settings))
        if not self.family.has_layers:
            # Its own processor needs torchvision. It joins small patches into large ones, which can be cut at once.
            self.processor.patch_size *= self.processor.pooling_kernel_size
            self.processor.pooling_kernel_size = 1

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Of the tensors that a checkpoint must hold."""
        return {name: list(tensor.shape) for name, tensor in self.model.state_dict().items()}

    def matrix_names(self) -> list[str]:
        """Those of numbered layers, which may stay narrower than the arithmetic.

        The modules before and after the layers may cast their input to the type of their matrix.
        """
        linears = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        return [f"{name}.weight" for name in linears if any(part.isdigit() for part in name.split("."))]

    def assign(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        _compute_buffers(self.model, self.model)
        self.model.load_state_dict(weights, assign=True)
        self.model.to(device)

    def preprocess(self, resized: Image.Image) -> dict[str, Tensor]:
        inputs = self.processor(images=[resized], do_resize=False, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name in self._input_names}

    def compute(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Gives [1 + additions, tokens, width]."""
        output = self.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_of_the_only_image(level) for level in levels])


def _keep_a_single_token(_projector: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
    """Mistral 3 squeezes the first axis of these, and would then fail on an image of one token, such as an icon."""
    return embeddings[None] if len(embeddings) == 1 else embeddings


def _compute_buffers(module: nn.Module, owner: Any) -> None:
    """Makes those that no checkpoint holds, such as RoPE's frequencies. `owner` is the nearest model around them."""
    if isinstance(module, transformers.PreTrainedModel):
        owner = module
    if names := module._non_persistent_buffers_set:
        for name in names:
            setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
        owner._init_weights(module)
    for child in module.children():
        _compute_buffers(child, owner)


def _of_the_only_image(features: Any) -> Tensor:
    """Some families give a tensor for each image, and others one for all."""
    tensor: Tensor = features if isinstance(features, Tensor) else features[0]
    return tensor.reshape(-1, tensor.shape[-1])
