"""Decides about a field that a body does not have. Clients send many, and most change nothing."""

from collections.abc import Iterable
from typing import Any

_SHORTEST_NEAR_MISS = 4  # shorter names are all within a letter of each other
_LONGEST_NEAR_MISS = 40

# Other servers take these, and the result depends on them. Each has the values that turn it off.
_CHANGE_THE_RESULT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "num_beams", "num_return_sequences", "n_cmpl", "n"), (1,)),
    **dict.fromkeys(("typical_p", "typ_p", "tfs", "tfs_z", "top_p", "temperature", "guidance_scale"), (1,)),
    **dict.fromkeys(("length_penalty", "repeat_penalty", "repetition_penalty"), (1,)),
    **dict.fromkeys(("top_a", "min_p", "mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("dynatemp_range", "smoothing_factor", "no_repeat_ngram_size", "epsilon_cutoff"), (0,)),
    **dict.fromkeys(("eta_cutoff", "penalty_alpha", "presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "min_length", "top_logprobs", "n_probs"), (0,)),
    **dict.fromkeys(("top_k", "top_n_sigma"), (0, -1)),
    **dict.fromkeys(("max_tokens", "max_new_tokens", "max_output_tokens", "max_completion_tokens"), ()),
    **dict.fromkeys(("n_predict", "num_predict", "max_length", "thinking_token_budget"), (-1,)),
    **dict.fromkeys(("use_beam_search", "watermark", "watermarking", "ignore_eos", "echo", "logprobs"), (False,)),
    **dict.fromkeys(("stop", "stop_sequences", "stop_token_ids", "bad_words", "allowed_token_ids"), ([],)),
    **dict.fromkeys(("logits_processors", "logprob_token_ids", "samplers", "lora", "tools", "messages"), ([],)),
    **dict.fromkeys(("logit_bias", "options", "parameters", "sampling_params", "mm_processor_kwargs"), ({},)),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "structural_tag", "response_format"), ("",)),
    **dict.fromkeys(("adapter_id", "lora_path", "chat_template", "prompt", "prompt_embeds", "system"), ("",)),
    **dict.fromkeys(("audio", "web_search_options", "moderation", "repetition_detection", "kv_transfer_params"), ()),
    **dict.fromkeys(("thread", "compaction"), ()),
    **dict.fromkeys(("seed", "do_sample", "mcp_servers", "container", "extra_body"), ([],)),
}


class UnknownFields:
    def __init__(self, known: Iterable[str]) -> None:
        self._known_by_variant = {variant: name for name in known for variant in _variants(name)}

    def objection(self, name: str, value: Any) -> str | None:
        """Why the field must be refused, or None if it can be ignored."""
        if name in _CHANGE_THE_RESULT:
            return None if value in _CHANGE_THE_RESULT[name] else "is not supported"
        for variant in _variants(name):
            if meant := self._known_by_variant.get(variant):
                return f"is not supported; did you mean {meant}?"
        return None


def _variants(name: str) -> list[str]:
    """Two names have one of these in common if they differ by one slip, apart from case and underscores."""
    letters = name.lower().replace("_", "").replace("-", "")
    if not _SHORTEST_NEAR_MISS <= len(letters) <= _LONGEST_NEAR_MISS:
        return [letters]
    return [letters, *(letters[:index] + letters[index + 1 :] for index in range(len(letters)))]
