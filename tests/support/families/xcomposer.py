"""A tiny InternLM-XComposer2.5, and a plain implementation of it that shares no code with the product."""

import json
import math

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch.nn import functional

from tests.support import checkpoints, vision
from tests.support.vision import TILE, TOWER

RANK = 8
WIDTH = 96
MERGED = 4 * TOWER["hidden_size"]
SIDE = TILE // 4 // 2


class XComposer:
    def __init__(self, folder, llama):
        torch.manual_seed(1)
        self.folder = checkpoints.as_internlm2(llama, folder)
        weights = checkpoints.load_file(folder / "model.safetensors")
        shapes = {"plora_glb_GN": (1, 1, MERGED), "plora_sub_GN": (1, 1, 1, MERGED)}
        shapes |= {"vision_proj.0.weight": (WIDTH, MERGED), "vision_proj.2.weight": (WIDTH, WIDTH)}
        shapes |= {"vision_proj.0.bias": (WIDTH,), "vision_proj.2.bias": (WIDTH,)}
        for name, weight in weights.items():
            if ".layers." in name and weight.ndim == 2:
                for kind in ("Plora", "lora_sft"):  # the second kind is for other modes, and must be ignored
                    shapes[name.replace("weight", f"{kind}_A.weight")] = RANK, weight.shape[1]
                    shapes[name.replace("weight", f"{kind}_B.weight")] = weight.shape[0], RANK
        self.clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**TOWER))
        checkpoints.randomized(self.clip).bfloat16()
        weights |= {name: (torch.randn(shape) * 0.2).bfloat16() for name, shape in shapes.items()}
        weights |= {f"vit.vision_tower.vision_model.{name}": each for name, each in self.clip.state_dict().items()}
        torch.save(weights, folder / "pytorch_model.bin")
        self.weights = {name: each.float() for name, each in weights.items()}
        self.clip.float()
        (folder / "model.safetensors").unlink()
        sizes = {"architectures": ["InternLMXComposer2ForCausalLM"], "vision_config": TOWER, "plora_rank": RANK}
        checkpoints.edit_json(folder / "config.json", model_type="internlm2", bias=False, **sizes)
        self.config = json.loads((folder / "config.json").read_text())

    @torch.inference_mode()
    def check(self, images, tokens, logprobs):
        table = self.weights["model.tok_embeddings.weight"]
        before = vision.encode(self.folder, "<|im_start|>user\n")
        after = vision.encode(self.folder, f"{vision.QUESTION}<|im_end|>\n<|im_start|>assistant\n")
        seen = torch.cat([self._see(image, 24 if len(images) == 1 else 6) for image in images])
        x = torch.cat([table[before], seen, table[after + tokens[:-1]]])
        is_image = torch.zeros(len(x), 1)
        is_image[len(before) : len(before) + len(seen)] = 1
        vision.assert_greedy(self._decode(x, is_image), tokens, logprobs)
        return before + [0] * len(seen) + after

    def _see(self, image, most):
        flipped = image.height > image.width
        image = image.transpose(Image.Transpose.TRANSPOSE) if flipped else image
        ratio = image.width / image.height
        scale = 1
        while (scale + 1) * math.ceil((scale + 1) / ratio) <= most and scale * TILE < image.width:
            scale += 1
        image = image.resize((scale * TILE, int(scale * TILE / ratio)), Image.Resampling.BILINEAR)
        image = ImageOps.expand(image, (0, 0, 0, -image.height % TILE), "white")
        image = image.transpose(Image.Transpose.TRANSPOSE) if flipped else image
        mean = transformers.image_utils.OPENAI_CLIP_MEAN
        std = transformers.image_utils.OPENAI_CLIP_STD
        pixels = torch.tensor((np.asarray(image) / 255 - mean) / std).float().permute(2, 0, 1)[None]
        overview = self._lines(functional.interpolate(pixels, (TILE, TILE), mode="bicubic"))
        x = torch.stack([*overview, self.weights["plora_glb_GN"].flatten(), *self._lines(pixels)])
        hidden = functional.gelu(x @ self.weights["vision_proj.0.weight"].T + self.weights["vision_proj.0.bias"])
        return hidden @ self.weights["vision_proj.2.weight"].T + self.weights["vision_proj.2.bias"]

    def _lines(self, pixels):
        for band in pixels.split(TILE, 2):
            tiles = [
                self.clip(tile).last_hidden_state[0, 1:].view(2 * SIDE, 2 * SIDE, -1) for tile in band.split(TILE, 3)
            ]
            for row in range(0, 2 * SIDE, 2):
                for tile in tiles:
                    yield from (tile[row : row + 2, at : at + 2].flatten() for at in range(0, 2 * SIDE, 2))
                yield self.weights["plora_sub_GN"].flatten()

    def _decode(self, x, is_image):
        weights = self.weights
        angles = torch.arange(len(x))[:, None] * 10000.0 ** (-torch.arange(8) / 8)

        def norm(x, name):
            return (
                x / (x.pow(2).mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt() * weights[f"{name}.weight"]
            )

        def project(x, name):
            extra = x @ weights[f"{name}.Plora_A.weight"].T @ weights[f"{name}.Plora_B.weight"].T
            return x @ weights[f"{name}.weight"].T + is_image * extra

        def rotate(head):
            turned = torch.complex(head[:, :8], head[:, 8:]) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], 1)

        for layer in ("model.layers.0.", "model.layers.1."):
            groups = project(norm(x, layer + "attention_norm"), layer + "attention.wqkv").view(len(x), 2, 5, 16)
            heads = []
            for *queries, key, value in groups.permute(1, 2, 0, 3):
                for query in queries:
                    scores = rotate(query) @ rotate(key).T / 4 + torch.full((len(x), len(x)), -math.inf).triu(1)
                    heads.append(scores.softmax(-1) @ value)
            x = x + project(torch.cat(heads, 1), layer + "attention.wo")
            gate, up = (project(norm(x, layer + "ffn_norm"), f"{layer}feed_forward.w{n}") for n in (1, 3))
            x = x + project(functional.silu(gate) * up, layer + "feed_forward.w2")
        return norm(x, "model.norm") @ weights["output.weight"].T
