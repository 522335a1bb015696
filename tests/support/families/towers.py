"""Tiny checkpoints of the families whose towers come whole from transformers, with transformers as their judge."""

import copy
import functools
import importlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from launcher.config.schema import ServerConfig
from launcher.preflight.ask_python import ChildInterpreter
from launcher.router.requests.request import Chat
from launcher.router.requests.served_model import ServedModel
from shard.runner.followers import _from_message, _to_message
from shard.startup import build_engine
from shard.vision import describe
from shard_proto.v1.control_pb2 import Assignment
from tests.support import checkpoints, ranks
from tests.support.families import tiny
from tests.support.vision import IMAGE_TOKEN, QUESTION, add_tokens, assert_greedy, file_of


class Family(NamedTuple):
    model_type: str
    text: tuple  # an entry of tiny.py
    tower: dict
    config: dict
    processor: str
    image_processor: dict
    markers: dict  # by the tokenizer's name for each; they get the ids from IMAGE_TOKEN on
    placeholder: str


_QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 56, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": checkpoints.SHAPE["hidden_size"]}
_QWEN3_TOWER = {**_QWEN_TOWER, "num_position_embeddings": 25}
_TOWER = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 56, "num_attention_heads": 2, "patch_size": 4}
_GEMMA4_TOWER = {**_TOWER, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
_AUDIO_MARKERS = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_THREE_LAYERS = {"num_hidden_layers": 3}


def _qwen(model_type, text, tower, processor="Qwen3VLProcessor", **more_text):
    sizes = {"patch_size": 4, "merge_size": 2, "min_pixels": 4 * 64, "max_pixels": 60 * 64}
    return Family(
        model_type,
        (text[0], text[1] | more_text),
        tower,
        {"vision_start_token_id": IMAGE_TOKEN + 1, "vision_end_token_id": IMAGE_TOKEN + 2},
        processor,
        {"image_processor_type": "Qwen2VLImageProcessor", **sizes},
        {"image_token": "<|image_pad|>", "start_token": "<|vision_start|>", "end_token": "<|vision_end|>"},
        "<|vision_start|><|image_pad|><|vision_end|>",
    )


def _gemma4(text, tower, model_type="gemma4"):
    text_type, options = tiny.TEXT_MODELS[text]
    sizes = {"patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 70}
    return Family(
        model_type,
        (text_type, options | {"pad_token_id": 0}),
        tower,
        {"boi_token_id": IMAGE_TOKEN + 1, "eoi_token_id": IMAGE_TOKEN + 2},
        "Gemma4Processor",
        {"image_processor_type": "Gemma4ImageProcessor", **sizes},
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", **_AUDIO_MARKERS},
        "<|image|>",
    )


def _with_sight(family):
    text_type, options = family.text
    return family._replace(text=(text_type, options | {"use_bidirectional_attention": "vision"}))


_DEEPSTACK = {**_QWEN3_TOWER, "deepstack_visual_indexes": [0, 1]}
FAMILIES = {
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        tiny.INNER_MODELS["qwen2_5_vl"],
        {**_QWEN_TOWER, "window_size": 24, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
    ),
    "qwen3_vl": _qwen("qwen3_vl", tiny.INNER_MODELS["qwen3_vl"], _DEEPSTACK, **_THREE_LAYERS),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", tiny.INNER_MODELS["qwen3_vl_moe"], _DEEPSTACK, **_THREE_LAYERS),
    "qwen3_5": _qwen("qwen3_5", tiny.TEXT_MODELS["qwen3_5"], _QWEN3_TOWER),
    "qwen3_5_moe": _qwen("qwen3_5_moe", tiny.TEXT_MODELS["qwen3_5_moe"], _QWEN3_TOWER),
    "gemma3": Family(
        "gemma3",
        tiny.TEXT_MODELS["gemma3"],
        {**_TOWER, "image_size": 32, "vision_use_head": False},
        {"mm_tokens_per_image": 16, "boi_token_index": IMAGE_TOKEN + 1, "eoi_token_index": IMAGE_TOKEN + 2},
        "Gemma3Processor",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
    ),
    "gemma4_26b": _with_sight(_gemma4("gemma4_26b", {**_GEMMA4_TOWER, "standardize": True})),
    "gemma4_e4b": _gemma4("gemma4_e4b", {**_GEMMA4_TOWER, "use_clipped_linears": True}),
    "gemma4_12b": _gemma4(
        "gemma4_12b",
        {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 80},
        "gemma4_unified",
    ),
    "mistral3": Family(
        "mistral3",
        tiny.TEXT_MODELS["ministral3"],
        {**_TOWER, "model_type": "pixtral", "head_dim": 16, "image_size": 64},
        {"spatial_merge_size": 2},
        "PixtralProcessor",
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 64}},
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "[IMG]",
    ),
}
_PROCESSOR_OPTIONS = {
    "Gemma3Processor": {"image_seq_length": 16},
    "Gemma4Processor": {"feature_extractor": None, "video_processor": None},
    "PixtralProcessor": {"patch_size": 4, "spatial_merge_size": 2},
    "Qwen2_5_VLProcessor": {"video_processor": None},
    "Qwen3VLProcessor": {"video_processor": None},
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}assistant:"
)


def parts_of(images, text=QUESTION):
    """Each image has a text after it."""
    return [part for _ in images for part in ({"type": "image"}, {"type": "text", "text": text})]


def encode(plan, *images, text=QUESTION):
    messages = [{"role": "user", "content": parts_of(images, text) or text}]
    return ServedModel(plan).encode(Chat(messages, images=[file_of(each) for each in images]), ServerConfig())


@dataclass
class Judged:
    folder: Path
    family: Family

    @functools.cached_property
    def model(self):
        model_class = transformers.AutoModelForImageTextToText
        return model_class.from_pretrained(self.folder, dtype=torch.float32, attn_implementation="eager")

    @functools.cached_property
    def processor(self):
        return processor_of(self.folder, self.family)

    def inputs(self, images, parts=None):
        template = json.loads((self.folder / "tokenizer_config.json").read_text())["chat_template"]
        messages = [{"role": "user", "content": parts or parts_of(images)}]
        text = self.processor.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        return dict(self.processor(images=[images], text=[text], return_tensors="pt"))

    def check(self, images, tokens, logprobs, parts=None):
        """Returns the prompt's tokens."""
        inputs = self.inputs(images, parts)
        prompt = inputs["input_ids"][0].tolist()
        del inputs["attention_mask"]
        inputs["input_ids"] = torch.tensor([prompt + list(tokens[:-1])])
        for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(tokens) - 1))
        if self.family.model_type == "gemma4_unified":
            inputs["attention_mask"] = self._masks_of_gemma_4(inputs["mm_token_type_ids"])
        with torch.inference_mode():
            assert_greedy(self.model(**inputs).logits[0], tokens, logprobs)
        return prompt

    def _masks_of_gemma_4(self, token_types):
        """This class has two rules. Its `forward` alone would let an image's tokens see ahead in full layers too."""
        length = token_types.shape[1]
        rows = torch.zeros(1, length, 1)
        positions = torch.arange(length)[None]
        return self.model.create_masks_for_generate(self.model.config, rows, None, None, positions, token_types)


def processor_of(folder, family):
    """transformers' processor for text and images together. Its parts for video would need torchvision."""
    settings = dict(family.image_processor)
    if family.model_type == "gemma4_unified":  # so would its own image processor, whose patches are of this size
        settings |= {"patch_size": 12, "pooling_kernel_size": 1}
    image_processor = getattr(transformers, settings["image_processor_type"] + "Pil").from_dict(settings)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), pad_token="<|im_end|>", extra_special_tokens=family.markers
    )
    processor_class = _pixtral_class() if family.model_type == "mistral3" else getattr(transformers, family.processor)
    options = _PROCESSOR_OPTIONS[family.processor]
    with mock.patch.object(processor_class, "check_argument_for_proper_class"):
        return processor_class(image_processor=image_processor, tokenizer=tokenizer, **options)


@functools.cache
def _pixtral_class():
    """Its module takes one function from a module that imports torchvision. The one for Pillow has that too."""
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = importlib.import_module(
        f"{package}.image_processing_pil_pixtral"
    )
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[f"{package}.image_processing_pixtral"]


def make(folder, name):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    family = FAMILIES[name]
    text_type, text = family.text
    config = transformers.AutoConfig.for_model(
        family.model_type,
        text_config=copy.deepcopy({"model_type": text_type, **checkpoints.SHAPE, **text}),
        vision_config=dict(family.tower),
        image_token_id=IMAGE_TOKEN,
        **family.config,
    )
    model = tiny.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    for key, bound in model.state_dict().items():
        if key.endswith(("put_min", "put_max")):
            bound.uniform_(1, 2).mul_(-1 if key.endswith("min") else 1)
    model.bfloat16().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(family.image_processor))
    checkpoints.write_tokenizer(folder)
    add_tokens(folder, *family.markers.values())
    template = _TEMPLATE.replace("PLACEHOLDER", family.placeholder)
    checkpoints.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return Judged(folder, family)


def answer_in_this_process(monkeypatch):
    """Spares each preflight the seconds in which a child would import transformers."""
    monkeypatch.setattr(ChildInterpreter, "ask_module", lambda _self, _doing, _module, question: _answer(question))


_answer = functools.cache(describe.answer)


def on_two_ranks(folder, monkeypatch, settings):
    """Rank 0, whose engine also has rank 1 run each batch, in the form in which that would arrive."""

    def broadcast(group, tensor, source):
        tensor.copy_(group._exchange(tensor)[source])

    monkeypatch.setattr(ranks.Threads, "broadcast", broadcast)
    first, second = ranks.local_ranks(folder, 2, monkeypatch, settings)

    def run(batch, *more):
        with ThreadPoolExecutor(1) as pool:
            followed = pool.submit(second.run, _from_message(_to_message(batch, step=0)))
            logits = first.runner.run(batch, *more)
            followed.result()
        return logits

    first.engine = build_engine(Assignment(plan=first.plan), first.runner, run, is_paced=False)
    return first
