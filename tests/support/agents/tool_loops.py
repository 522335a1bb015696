"""A conversation in which a model calls two tools in turn and then answers, as each official client holds it."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

QUESTION = "What is the weather in Paris, and what time is it there?"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
RESULTS = {"get_weather": "RAIN, 12 degrees", "get_time": "NOON"}
FUNCTIONS = [{"name": name, "description": "Looks it up for a city.", "parameters": CITY} for name in RESULTS]
MAX_TOKENS = 200


@dataclass
class Transcript:
    calls: list = field(default_factory=list)
    reasoning: list = field(default_factory=list)
    text: str = ""

    def run(self, name, arguments):
        self.calls.append((name, json.loads(arguments) if isinstance(arguments, str) else arguments))
        return RESULTS[name]

    def answer_chat_message(self, message):
        """Records an assistant's message, and returns the results of its calls as messages."""
        self.text = message.content
        self.reasoning += filter(None, [getattr(message, "reasoning_content", None)])
        results = []
        for call in message.tool_calls or ():
            result = self.run(call.function.name, call.function.arguments)
            results.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return results


SCRIPTED = Transcript(
    calls=[("get_weather", {"city": "Paris, Île-de-France"}), ("get_time", {"city": "Paris"})],
    reasoning=["First the weather.", "Now the time.", "That is all."],
    text="It is noon, and it rains.",
)


def follow_the_script(script):
    """Each turn is cued by the last tool's result. Returns how many tokens reach into the first call's arguments."""
    turns = {
        "NOON": script.message(SCRIPTED.text, reasoning=SCRIPTED.reasoning[2]),
        "RAIN": script.message(calls=SCRIPTED.calls[1:], reasoning=SCRIPTED.reasoning[1]),
        "": script.message(calls=SCRIPTED.calls[:1], reasoning=SCRIPTED.reasoning[0]),
    }
    script.say_on_cues(turns)
    return len(script.speaker.tokens(turns[""].partition("Î")[0])) + 1  # and into the middle of a character


def check_forced(transcript):
    assert [name for name, _ in transcript.calls] == list(RESULTS)
    assert all(isinstance(arguments["city"], str) for _, arguments in transcript.calls)
    assert transcript.text.strip()


def choices(forced):
    """A small model has to be told what to call, and when to stop."""
    return [*RESULTS, "none"] if forced else ["auto"] * 3


def chat_choice(choice):
    return choice if choice in ("auto", "none") else {"type": "function", "function": {"name": choice}}


def chat_loop(url, model, *, stream, forced):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    transcript = Transcript()
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {**function, "strict": True}} for function in FUNCTIONS]
    for choice in choices(forced):
        body = {"messages": messages, "tools": tools, "tool_choice": chat_choice(choice), "max_tokens": MAX_TOKENS}
        if stream:
            with client.chat.completions.stream(model=model, temperature=0, **body) as events:
                message = events.until_done().current_completion_snapshot.choices[0].message
        else:
            message = client.chat.completions.create(model=model, temperature=0, **body).choices[0].message
        messages += [message, *transcript.answer_chat_message(message)]
    return transcript


def responses_loop(url, model, *, stream, forced):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    transcript = Transcript()
    items = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    for choice in choices(forced):
        tool_choice = choice if choice in ("auto", "none") else {"type": "function", "name": choice}
        body = {"input": items, "tools": tools, "tool_choice": tool_choice, "max_output_tokens": MAX_TOKENS}
        if stream:
            with client.responses.stream(model=model, temperature=0, **body) as events:
                *_, last = events
            response = last.response
        else:
            response = client.responses.create(model=model, temperature=0, **body)
        items += response.output
        transcript.text = response.output_text
        for item in response.output:
            if item.type == "reasoning":
                transcript.reasoning.append(item.content[0].text)
            elif item.type == "function_call":
                result = transcript.run(item.name, item.arguments)
                items.append({"type": "function_call_output", "call_id": item.call_id, "output": result})
    return transcript


def messages_loop(url, model, *, stream, forced):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    transcript = Transcript()
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"name": each["name"], "description": each["description"], "input_schema": CITY} for each in FUNCTIONS]
    for choice in choices(forced):
        tool_choice = {"type": choice} if choice in ("auto", "none") else {"type": "tool", "name": choice}
        body = {"messages": messages, "tools": tools, "tool_choice": tool_choice, "max_tokens": MAX_TOKENS}
        body["extra_body"] = {"temperature": 0}
        if stream:
            with client.messages.stream(model=model, **body) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(model=model, **body)
        transcript.text = "".join(block.text for block in message.content if block.type == "text")
        transcript.reasoning += [block.thinking for block in message.content if block.type == "thinking"]
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": transcript.run(block.name, block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return transcript


OFFICIAL_LOOPS = [chat_loop, responses_loop, messages_loop]
