"""OpenAI's responses, whole and in chunks."""

from pydantic_core import to_json

from launcher.router.answers.answer import Answer
from launcher.router.answers.events import Delta, Event, PromptToken, Usage
from launcher.router.api.json_text import JsonArray, json_with_arrays
from launcher.router.api.openai.bodies import Style
from launcher.router.api.openai.choices import ChatChoice, Choice, CompletionChoice
from launcher.router.api.protocol import Json, Speller, sse_event
from shard_proto import VERSION

_END_OF_STREAM = b"data: [DONE]\n\n"
_BYTES_PER_TOKEN = 20  # of its text, in a whole answer


class _OpenAISpeller(Speller):
    whole_object: str
    chunk_object: str
    choice_type: type[Choice]

    def __init__(self, answer: Answer) -> None:
        call = answer.call
        self._answer = answer
        self._style: Style = call.style
        self.is_stream = self._style.stream
        self._choices = [self.choice_type(answer, index) for index in range(len(call.choices))]
        self._prompt_tokens = call.prompt_tokens
        self._completion_tokens = 0  # those spelt so far
        self._envelope = {
            "id": call.id,
            "object": self.chunk_object if self.is_stream else self.whole_object,
            "created": call.created,
            "model": call.model_name,
            "system_fingerprint": f"shardkeeper-{VERSION}",
        }
        # Every chunk starts alike, and most have nothing that needs the slower of the two encoders.
        self._chunk_start = b"data: " + to_json(self._envelope).removesuffix(b"}") + b',"choices":['
        self._no_usage = b',"usage":null' if self._style.ends_with_usage else b""
        has_arrays = self._style.has_token_ids or call.sampling.HasField("logprobs")
        self._encode_choice = json_with_arrays if has_arrays else to_json

    def spell(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return self._spell_delta(event)
        if isinstance(event, PromptToken):
            self._choices[event.choice].add_prompt_token(event)
            return b""
        if not self.is_stream:
            choices = [choice.take() for choice in self._choices]
            whole = {**self._envelope, "choices": choices, "usage": self._final_usage(event)}
            return json_with_arrays({**whole, **self._about_the_prompt()})
        if self._style.ends_with_usage:
            return sse_event({**self._envelope, "choices": [], "usage": self._final_usage(event)}) + _END_OF_STREAM
        return _END_OF_STREAM

    def size(self) -> int:
        return self._completion_tokens * _BYTES_PER_TOKEN + sum(choice.arrays_size for choice in self._choices)

    def _spell_delta(self, delta: Delta) -> bytes:
        choice = self._choices[delta.choice]
        choice.add(delta)
        if not self._style.only_echoes:
            self._completion_tokens += 1
        if not self.is_stream:
            return b""
        usage = b',"usage":' + to_json(self._usage()) if self._style.always_has_usage else self._no_usage
        return b"%s%s]%s}\n\n" % (self._chunk_start, self._encode_choice(choice.take()), usage)

    def _about_the_prompt(self) -> Json:
        return {}

    def _final_usage(self, usage: Usage) -> Json:
        return {
            **self._usage(),
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }


class CompletionSpeller(_OpenAISpeller):
    whole_object = "text_completion"
    chunk_object = "text_completion"
    choice_type = CompletionChoice


class ChatSpeller(_OpenAISpeller):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    choice_type = ChatChoice

    def opening(self) -> bytes:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunks = [{**self._envelope, "choices": [{"index": index, **choice}]} for index in range(len(self._choices))]
        chunks[0] |= self._about_the_prompt()
        if self._style.always_has_usage or self._style.ends_with_usage:
            for chunk in chunks:
                chunk["usage"] = self._usage() if self._style.always_has_usage else None
        return b"".join(b"data: %s\n\n" % json_with_arrays(chunk) for chunk in chunks)

    def _about_the_prompt(self) -> Json:
        fields: Json = {}
        if self._style.has_token_ids:
            fields["prompt_token_ids"] = JsonArray(self._answer.call.prompts[0].tokens)
        if self._choices[0].prompt_logprobs:
            fields["prompt_logprobs"] = self._choices[0].prompt_logprobs
        return fields
