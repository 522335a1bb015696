"""Reads a tokenizer's file and class on standard input, and prints as JSON what transformers makes of them.

The answer holds either the `tokenizer`, in the form of a tokenizer.json, or the `problem`.
"""

import json
import sys
from pathlib import Path


def convert(main_file: Path, class_name: str) -> dict[str, str]:
    """An empty `class_name` leaves the choice to transformers. No code from the checkpoint is run."""
    import transformers  # It is imported here, so that a broken installation is a problem like any other.

    tokenizer_class = getattr(transformers, class_name or "AutoTokenizer", None)
    if tokenizer_class is None or "Tokenizer" not in tokenizer_class.__name__:
        return {"problem": f"transformers has no {class_name}, and no code from a checkpoint is run"}
    tokenizer = tokenizer_class.from_pretrained(main_file.parent, local_files_only=True, trust_remote_code=False)
    loaded_class = type(tokenizer)
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        return {"problem": f"transformers has {loaded_class.__name__} only as Python code"}
    if loaded_class is transformers.TokenizersBackend:  # This is its fallback, which knows no rules either.
        return {"problem": "the checkpoint names no particular class"}
    if main_file.name not in tokenizer.vocab_files_names.values():  # It has silently made an empty vocabulary.
        return {"problem": f"{loaded_class.__name__} does not read such a file"}
    return {"tokenizer": tokenizer.backend_tokenizer.to_str()}


def main() -> None:
    question = json.load(sys.stdin)
    try:
        answer = convert(Path(question["main_file"]), question["class_name"])
    except Exception as error:  # Any of dozens of converters can fail, on any file.
        reason = str(error).strip().partition("\n")[0]
        answer = {"problem": f"transformers cannot convert it ({type(error).__name__}: {reason})"}
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    main()
