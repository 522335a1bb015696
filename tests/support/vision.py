"""Tiny vision-language checkpoints, pictures, and what each model should make of them."""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.support import checkpoints, oracle

TILE = 32
TOWER = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 3, "num_attention_heads": 5}
TOWER |= {"image_size": TILE, "patch_size": 4}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
IMAGE_TOKEN = checkpoints.VOCAB - 7
QUESTION = "What differs?"
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def chat(*images, text=QUESTION):
    return [{"role": "user", "content": text, "images": [file_of(image) for image in images]}]


def openai_chat(*urls, text=QUESTION):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def add_tokens(folder, *tokens):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(str(folder / "tokenizer.json"))


def encode(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def assert_greedy(logits, tokens, logprobs):
    """`logits` are those of the prompt and all but the last of the tokens."""
    oracle.assert_likeliest(logits[-len(tokens) :], tokens, logprobs, tolerance=2e-3)


@dataclass
class Judged:
    """A checkpoint, with the same model in transformers."""

    folder: Path
    model: object
    processor: object
    frame: str = "<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n"

    def check(self, images, tokens, logprobs):
        """Returns the prompt's tokens."""
        if self.model.config.model_type == "internvl":
            inputs = self.processor(images, crop_to_patches=True, return_tensors="pt")
            text = "".join(f"<img>{'<IMG_CONTEXT>' * 16 * int(count)}</img>\n" for count in inputs["num_patches"])
        else:
            from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

            inputs = self.processor([images], return_row_col_info=True, return_tensors="pt")
            markers = "<fake_token_around_image>", "<image>", "<global-img>"
            grids = zip(inputs["rows"][0], inputs["cols"][0], strict=True)
            text = "".join(get_image_prompt_string(*grid, 16, *markers) for grid in grids)
        prompt = encode(self.folder, self.frame % (text + QUESTION))
        with torch.inference_mode():
            logits = self.model(torch.tensor([prompt + tokens[:-1]]), pixel_values=inputs["pixel_values"]).logits[0]
        assert_greedy(logits, tokens, logprobs)
        return prompt


def _make(folder, model_type, text_type, tower, processor, **more):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    text = {"model_type": text_type, **checkpoints.SHAPE}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=TOWER | tower,
        image_token_id=IMAGE_TOKEN,
        tie_word_embeddings=False,
        **more,
    )
    model = checkpoints.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)
    checkpoints.write_tokenizer(folder)
    return Judged(folder, type(model).from_pretrained(folder, dtype=torch.float32), processor)


def smolvlm(folder):
    from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

    processor = SmolVLMImageProcessorPil(size={"longest_edge": 3 * TILE}, max_image_size={"longest_edge": TILE})
    made = _make(folder, "smolvlm", "llama", {}, processor, scale_factor=2)
    add_tokens(folder, "<image>", "<fake_token_around_image>", "<global-img>")
    checkpoints.edit_json(folder / "tokenizer_config.json", chat_template=PARTS_ONLY)
    made.frame = "user: %sassistant:"
    return made


def internvl(folder, text_type="qwen2", *, large=False, **more):
    """The tower is like that of the small models, or of the 26B."""
    from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil

    tower = {"norm_type": "rms_norm", "use_qk_norm": True} if large else {"attention_bias": True}
    processor = GotOcr2ImageProcessorPil(size={"height": TILE, "width": TILE}, **IMAGENET)
    made = _make(folder, "internvl", text_type, tower, processor, image_seq_length=16, **more)
    add_tokens(folder, "<IMG_CONTEXT>", "<img>", "</img>")
    return made


def published_internvl(folder, inside):
    """With InternLM2 inside it is like the 26B, and with another model like the small ones."""
    large = inside == "internlm2"
    layer = -1 if inside == "internlm2" else -2
    made = internvl(folder, "llama" if large else inside, large=large, vision_feature_layer=layer)
    if large:
        checkpoints.as_internlm2(folder, folder)
    renames = {
        "vision_tower.embeddings.cls_token": "vision_model.embeddings.class_embedding",
        "vision_tower.embeddings.position_embeddings": "vision_model.embeddings.position_embedding",
        "vision_tower.embeddings.patch_embeddings.projection": "vision_model.embeddings.patch_embedding",
        "vision_tower.encoder.layer.": "vision_model.encoder.layers.",
        "attention.q_proj": "attn.qkv",
        "attention.projection_layer": "attn.proj",
        **{f"attention.{each}_norm": f"attn.{each}_norm" for each in "qk"},
        "lambda_1": "ls1",
        "lambda_2": "ls2",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        **{
            f"multi_modal_projector.{old}": f"mlp1.{new}"
            for old, new in (("layer_norm", 0), ("linear_1", 1), ("linear_2", 3))
        },
    }
    checkpoints.convert(folder, folder, renames, lambda *parts: torch.cat(parts), within="attention")
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"model_type": inside, "bias": False}
    tower = TOWER | ({} if large else {"norm_type": "layer_norm", "qk_normalization": False, "qkv_bias": True})
    config = {"model_type": "internvl_chat", "llm_config": text, "vision_config": tower, "select_layer": layer}
    config |= {"ps_version": "v2", "dynamic_image_size": True, "use_thumbnail": True, "max_dynamic_patch": 12}
    (folder / "config.json").write_text(json.dumps(config | {"template": "internlm2-chat"}))
    (folder / "preprocessor_config.json").unlink()
    system = (
        "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"
    )
    made.frame = f"<|im_start|>system\n{system}<|im_end|><|im_start|>user\n%s<|im_end|><|im_start|>assistant\n"
    return made
