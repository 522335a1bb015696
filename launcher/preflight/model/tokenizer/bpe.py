"""The steps that the builders of BPE tokenizers share."""

from collections.abc import Iterable, Mapping

from tokenizers import Regex, pre_tokenizers


def byte_level_words(patterns: Iterable[str]) -> pre_tokenizers.Sequence:
    """Splits text into words by each pattern in turn, and then spells each byte as a character."""
    into_words = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*into_words, into_bytes])


def merges_by_rank(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """For a format that lists no merges, but joins whichever two neighbours make the token of the lowest rank."""
    merges = []
    for token in sorted(ranks, key=lambda token: ranks[token]):
        for cut in range(1, len(token)):
            left = token[:cut]
            right = token[cut:]
            if left in ranks and right in ranks:
                merges.append((left, right))
    return merges
