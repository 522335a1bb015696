"""How a byte-level BPE splits text into words. A GGUF file has only a name for that, in tokenizer.ggml.pre."""

from typing import NamedTuple


class WordRules(NamedTuple):
    patterns: tuple[str, ...]  # each in turn splits the pieces so far, into its matches and what lies between them
    takes_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # if the file does not say


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _WORD_LEAD + r"\p{L}+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_NUMBER = r"\p{N}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_NEWLINES = r"[\r\n]*"
_SPACES = _any_of(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")

_GPT2 = _any_of("'(?:[stmd]|re|ve|ll)", r" ?\p{L}+", r" ?\p{N}+", _SIGNS, r"\s+(?!\S)", r"\s+")
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{0964}\x{06D4}\x{060C})]+"
_DEEPSEEK_CJK = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"
# The letters that have a case, but for a few blocks, such as Georgian and the mathematical alphabets.
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{0560}-\x{0588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68}"
    r"\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]+"
)
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+"
_DEEPSEEK_V3 = _any_of(
    r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+" + _NEWLINES, _SPACES
)
_HAN = r"[\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2EBEF}\x{2F800}-\x{2FA1F}]"
_KIMI = _any_of(
    _HAN + "+", rf"{_WORD_LEAD}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTION}?", _THREE_DIGITS, _SIGNS + _NEWLINES, _SPACES
)


def _like_gpt4(digits: str, word: str = _WORD, signs: str = _SIGNS + _NEWLINES) -> str:
    return _any_of(_CONTRACTION, word, digits, signs, _SPACES)


def _by_case(digits: str, ending: str = "") -> str:
    """A capital after a small letter starts a word. llama.cpp counts every letter beyond ASCII as both."""
    capital = r"[\p{L}&&[^a-z]]"
    small = r"[\p{L}&&[^A-Z]]"
    words = (f"{_WORD_LEAD}{capital}*{small}+{ending}", f"{_WORD_LEAD}{capital}+{small}*{ending}")
    return _any_of(*words, digits, _SIGNS + r"[\r\n/]*", _SPACES)


_NAMES_BY_RULES = {
    WordRules((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")): "default",
    WordRules((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")): "falcon",
    WordRules((_GPT2,)): "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling",
    WordRules((_DIGIT, _GPT2)): "smollm starcoder refact command-r codeshell exaone minerva-7b",
    WordRules((_like_gpt4(_THREE_DIGITS),), takes_whole_words=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2"
    ),
    WordRules((_like_gpt4(_THREE_DIGITS),)): "dbrx smaug-bpe glm4 chatglm-bpe",
    WordRules((_like_gpt4(_DIGIT),)): "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2",
    WordRules((_like_gpt4(_DIGIT, _WORD_LEAD + r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+" + _NEWLINES),)): "qwen35",
    WordRules((_like_gpt4(_DIGIT, signs=_SIGNS),)): "seed-coder",
    WordRules((_THREE_DIGITS, _like_gpt4(_NUMBER)), takes_whole_words=True): "minicpm5",
    WordRules((_by_case(_DIGIT),), takes_whole_words=True, adds_bos=True): "tekken",
    WordRules((_by_case(_THREE_DIGITS, _CONTRACTION + "?"),)): "gpt-4o llama4 kanana2 minimax-m2",
    WordRules((r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+\z", _DEEPSEEK_CJK, _NUMBER)): "deepseek-llm",
    WordRules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)): "deepseek-coder",
    WordRules((_THREE_DIGITS, r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+", _DEEPSEEK_V3)): (
        "deepseek-v3 hunyuan-dense joyai-llm"
    ),
    WordRules((_KIMI,)): "kimi-k2",
    WordRules((_BLOOM,)): "bloom poro-chat gpt3-finnish",
    WordRules((_BLOOM, _DIGIT)): "viking",
}
WORD_RULES = {name: rules for rules, names in _NAMES_BY_RULES.items() for name in names.split()}
