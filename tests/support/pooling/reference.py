"""What sentence-transformers makes of some texts: the tokens that it gives its model, and its results in float32."""

from typing import NamedTuple

import numpy
import torch

from tests.support.pooling.local import submit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "A class defines a new type of object.",
    "hello",
    "",
    "The for statement is used to iterate over the elements of a sequence, such as a string, a tuple or a list. " * 2,
    "Naïve café: 你好, and [PAD] is only a word here.",
    "A loop defines a new type of object.",
]
PAIRS = [("What does a class define?", text) for text in TEXTS if text]


class Reference(NamedTuple):
    submits: list
    vectors: numpy.ndarray
    max_context: int


def embed(folder, texts=TEXTS, prompt=None):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32})
    leaves_prompt_out = any(getattr(module, "include_prompt", True) is False for module in model)
    submits = [_submit(model.preprocess([text], prompt=prompt), leaves_prompt_out) for text in texts]
    return Reference(submits, model.encode(texts, prompt=prompt, batch_size=1), model.max_seq_length)


def rerank(folder, pairs=PAIRS):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32})
    scores = model.predict(pairs, activation_fn=torch.nn.Identity(), batch_size=1)
    return Reference([_submit(model.preprocess([pair])) for pair in pairs], scores[:, None], model.max_seq_length)


def _submit(features, leaves_prompt_out=False):
    types = features["token_type_ids"][0].tolist() if "token_type_ids" in features else []
    return submit(
        features["input_ids"][0].tolist(),
        second_segment=types.index(1) if 1 in types else 0,
        skipped=int(features.get("prompt_length", 0)) if leaves_prompt_out else 0,
    )


def assert_close(vectors, expected, tolerance=2e-5):
    """As a fraction of the largest number, or of 1."""
    assert vectors.shape == expected.shape
    assert numpy.abs(vectors - expected).max() <= tolerance * max(1, numpy.abs(expected).max())
