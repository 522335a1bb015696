"""How a script that describes a model reads its question, and prints its answer or the problem."""

import json
import sys
from collections.abc import Callable
from typing import Any

from shard.via_transformers.architecture import EncoderError, UnsupportedError


def answer_with(describe_model: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    try:
        answer = describe_model(json.load(sys.stdin))
    except UnsupportedError as error:
        answer = {"problem": str(error), "is_encoder": isinstance(error, EncoderError)}
    except Exception as error:  # any of hundreds of architectures, on any config
        answer = {"problem": f"transformers cannot build it from this config.json ({type(error).__name__}: {error})"}
    print(f"\n{json.dumps(answer)}")  # on a line of its own, whatever a library has printed
