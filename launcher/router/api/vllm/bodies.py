"""The bodies of vLLM's /tokenize and /detokenize, and their replies."""

from typing import Any

from pydantic_core import to_json

from launcher.router.api.openai.bodies import ChatFields
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.request import Encoding, Prompt, TokenIds
from launcher.router.requests.validation import Body


class _TokenizeFields(Body):
    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TokenizeTextBody(_TokenizeFields):
    prompt: str


class TokenizeChatBody(_TokenizeFields, ChatFields):
    pass


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds


def is_tokenize_body(data: Any) -> bool:
    """TGI has the same path."""
    return isinstance(data, dict) and "inputs" not in data and ("prompt" in data or "messages" in data)


def tokenize(bench: Workbench, data: dict[str, Any]) -> bytes:
    body = TokenizeChatBody.parse(data) if "messages" in data else TokenizeTextBody.parse(data)
    model = bench.model
    model.check_name(body.model)
    prompt: Prompt = body.chat() if isinstance(body, TokenizeChatBody) else body.prompt
    tokens = bench.encode(prompt, Encoding(body.add_special_tokens)).tokens
    names = list(map(model.codec.token_name, tokens)) if body.return_token_strs else None
    return to_json(
        {"count": len(tokens), "max_model_len": model.plan.max_context, "tokens": tokens, "token_strs": names}
    )


def detokenize(bench: Workbench, body: bytes) -> bytes:
    parsed = bench.parse(DetokenizeBody, body)
    bench.model.check_name(parsed.model)
    bench.model.check_token_ids("tokens", parsed.tokens)
    return to_json({"prompt": bench.model.codec.decode(parsed.tokens, with_special=True)})
