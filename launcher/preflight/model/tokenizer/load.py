"""Loads tokenizer.json, or else converts a checkpoint's older tokenizer files.

Those files leave part of the behaviour to the Python class that tokenizer_config.json names. Our converters take
the classes that they are known to match, which costs no import. Any other class goes to transformers, in a child.
If transformers cannot convert it either, ours do their best, with a warning.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from launcher.errors import StartError
from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import is_installed
from launcher.preflight.model.tokenizer.from_merges import MERGES_CLASSES, from_merges
from launcher.preflight.model.tokenizer.from_sentencepiece import SENTENCEPIECE_CLASSES, from_sentencepiece
from launcher.preflight.model.tokenizer.from_tiktoken import TIKTOKEN_CLASSES, from_tiktoken
from launcher.preflight.model.tokenizer.from_wordpiece import WORDPIECE_CLASSES, from_wordpiece
from launcher.preflight.model.tokenizer.settings import read_added_tokens
from shard.checkpoint.bad_downloads import refuse_bad_download
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import names_in, tokenizer_files

# The class that transformers takes for a model_type if the checkpoint names none, where our converters know it.
_DEFAULT_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "llama": "LlamaTokenizer",
    "gemma2": "GemmaTokenizer",
    "internlm2": "InternLM2Tokenizer",
    "kimi_k2": "TikTokenTokenizer",
    "kimi_k25": "TikTokenTokenizer",
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "electra": "ElectraTokenizer",
}
_KNOWN_CLASSES = {
    "tokenizer.model": SENTENCEPIECE_CLASSES,
    "vocab.json": MERGES_CLASSES,
    "tiktoken.model": TIKTOKEN_CLASSES,
    "vocab.txt": WORDPIECE_CLASSES,
}
_GUESSABLE = ("tokenizer.model", "vocab.json", "tiktoken.model")  # the others do not tell which tokens frame a text


@dataclass(frozen=True)
class TokenizerSource:
    folder: Path
    model_config: Mapping[str, Any]  # config.json
    config: Mapping[str, Any]  # tokenizer_config.json
    special_tokens: Mapping[str, str]

    @property
    def class_name(self) -> str:
        """Empty if the checkpoint names no class, and its model_type has none that our converters know."""
        named = self.config.get("tokenizer_class") or self.model_config.get("tokenizer_class")
        default = _DEFAULT_CLASSES.get(str(self.model_config.get("model_type")), "")
        return str(named or default).removesuffix("Fast")


def load_tokenizer(source: TokenizerSource, interpreter: ChildInterpreter) -> tuple[Tokenizer, list[str]]:
    """Returns the tokenizer, with a warning if it may not be the one that the model was trained with."""
    paths = [source.folder / name for name in tokenizer_files(names_in(source.folder))]
    if not paths:
        raise CheckpointError(
            f"{source.folder} has no tokenizer: neither tokenizer.json, tokenizer.model, tiktoken.model, "
            "vocab.txt nor vocab.json with merges.txt"
        )
    main_file = paths[0]
    with _naming_unreadable(main_file):
        for path in paths:
            refuse_bad_download(path)
        added_tokens = read_added_tokens(source.folder, source.config)
        if main_file.name == "tokenizer.json":
            tokenizer = Tokenizer.from_file(str(main_file))
            warnings: list[str] = []
        else:
            tokenizer, warnings = _convert(source, main_file, added_tokens, interpreter)
    tokenizer.add_tokens([added_tokens[token_id] for token_id in sorted(added_tokens)])
    _mark_special_tokens(tokenizer, source.special_tokens)
    return tokenizer, warnings


@contextmanager
def _naming_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, StartError):
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise CheckpointError(f"{path} cannot be read: {error}") from None


def _convert(
    source: TokenizerSource, main_file: Path, added_tokens: Mapping[int, AddedToken], interpreter: ChildInterpreter
) -> tuple[Tokenizer, list[str]]:
    if source.class_name in _KNOWN_CLASSES.get(main_file.name, ()):
        return _convert_here(source, main_file, added_tokens), []
    answer = _ask_transformers(main_file, source.class_name, interpreter)
    if "tokenizer" in answer:
        return Tokenizer.from_str(answer["tokenizer"]), []
    if main_file.name not in _GUESSABLE:
        raise CheckpointError(
            f"{source.folder} has no tokenizer.json, and {main_file.name} cannot be converted, because "
            f"{answer['problem']}; add the model's tokenizer.json"
        )
    warning = (
        f"{source.folder} has no tokenizer.json, and {main_file.name} was converted without the rules of its "
        f"tokenizer class, because {answer['problem']}. Text may be split into other tokens than the model was "
        "trained on; to be sure, add the model's tokenizer.json"
    )
    return _convert_here(source, main_file, added_tokens), [warning]


def _ask_transformers(main_file: Path, class_name: str, interpreter: ChildInterpreter) -> dict[str, str]:
    """The answer holds either a `tokenizer`, as JSON, or the `problem`."""
    if not is_installed("transformers"):
        return {"problem": "the extra `transformers`, which has those rules, is not installed"}
    question = json.dumps({"main_file": str(main_file), "class_name": class_name})
    module = "shard.via_transformers.scripts.convert_tokenizer"
    answer: dict[str, str] = json.loads(interpreter.ask_module("converting the tokenizer", module, question))
    return answer


def _convert_here(source: TokenizerSource, main_file: Path, added_tokens: Mapping[int, AddedToken]) -> Tokenizer:
    added_ids = {token.content: token_id for token_id, token in added_tokens.items()}
    if main_file.name == "vocab.txt":
        return from_wordpiece(main_file, source.config, source.special_tokens)
    is_sentencepiece = main_file.name == "tokenizer.model"
    if is_sentencepiece:
        tokenizer = from_sentencepiece(main_file, added_ids, source.config)
    elif main_file.name == "tiktoken.model":
        tokenizer = from_tiktoken(main_file, added_ids)
    else:
        add_prefix_space = bool(source.config.get("add_prefix_space"))
        tokenizer = from_merges(source.folder, added_ids, source.class_name, add_prefix_space=add_prefix_space)
    _add_bos_and_eos(tokenizer, source, bos_by_default=is_sentencepiece)
    return tokenizer


def _add_bos_and_eos(tokenizer: Tokenizer, source: TokenizerSource, *, bos_by_default: bool) -> None:
    """Puts around each text the tokens that the settings ask for, if the vocabulary has all of them."""
    before = []
    if source.config.get("add_bos_token", bos_by_default):
        before.append(source.special_tokens.get("bos_token", "<s>"))
    after = []
    if source.config.get("add_eos_token"):
        after.append(source.special_tokens.get("eos_token", "</s>"))
    ids = {text: tokenizer.token_to_id(text) for text in before + after}
    if ids and None not in ids.values():
        template = [*before, "$A", *after]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=list(ids.items()))


def _mark_special_tokens(tokenizer: Tokenizer, special_tokens: Mapping[str, str]) -> None:
    """A special token that is only an entry of the vocabulary would be split in a prompt, and shown in an answer."""
    marked = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    in_vocabulary = [text for text in special_tokens.values() if tokenizer.token_to_id(text) is not None]
    tokenizer.add_special_tokens([text for text in in_vocabulary if text not in marked])
