import functools
from itertools import groupby
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from launcher.text.codec import Codec
from launcher.text.stream import Detokenizer, StopFilter, StopText, TokenAwareStopFilter
from launcher.text.template import ChatError, ChatTemplate
from tests.support import checkpoints
from tests.support.local import preflight


def byte_fallback_tokenizer():
    """Decodes as Llama 2's does."""
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "你", "\ufffd"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@functools.cache
def codec_and_size(kind):
    tokenizer = checkpoints.byte_level_tokenizer() if kind == "byte level" else byte_fallback_tokenizer()
    return Codec(tokenizer), tokenizer.get_vocab_size()


def whole_text(codec, tokens):
    """As the tokenizer decodes them, except that a bad byte does not spoil the good ones in its run of byte tokens."""
    tokens = list(filter(codec.has_text, tokens))
    repaired = []
    for are_bytes, run in groupby(tokens, key=lambda token: bool(codec.byte_of(token))):
        if are_bytes:
            valid = b"".join(map(codec.byte_of, run)).decode(errors="replace").encode()
            run = [2 + byte for byte in valid]
        repaired += run
    return codec.decode(repaired)


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
@settings(max_examples=400)
@given(data=st.data(), continues=st.booleans())
def test_the_joined_stream_is_the_whole_text(kind, data, continues):
    codec, size = codec_and_size(kind)
    runs = st.one_of(
        st.text("ab 你好🙂é\n\ufffd", max_size=6).map(codec.encode),
        st.lists(st.integers(0, size + 2) | st.integers(size - 8, size), max_size=4),
    )
    tokens = [token for run in data.draw(st.lists(runs, max_size=6)) for token in run]
    tokens = tokens[: data.draw(st.integers(0, len(tokens)))]
    stream = Detokenizer(codec, continues_text=continues)
    joined = "".join(map(stream.push, tokens)) + stream.flush()
    assert joined == (whole_text(codec, codec.encode("b") + tokens)[1:] if continues else whole_text(codec, tokens))


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
@settings(max_examples=200)
@given(data=st.data())
def test_a_long_run_of_broken_characters_also_joins_to_the_whole_text(kind, data):
    codec, _ = codec_and_size(kind)
    fragments = [*codec.encode("𝄞"), *codec.encode("\ufffd"), *codec.encode("ᚠ")]
    tokens = data.draw(st.lists(st.sampled_from(fragments), min_size=20, max_size=80))
    stream = Detokenizer(codec, continues_text=False)
    assert "".join(map(stream.push, tokens)) + stream.flush() == whole_text(codec, tokens)


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_a_character_that_never_ends_costs_the_same_for_each_token(kind, monkeypatch):
    codec, _ = codec_and_size(kind)
    first_byte = codec.encode("𝄞")[-4]
    decode = Mock(wraps=codec.decode)
    monkeypatch.setattr(codec, "decode", decode)
    stream = Detokenizer(codec, continues_text=False)
    assert "".join(map(stream.push, [first_byte] * 2000)) + stream.flush() == "\ufffd" * 2000
    assert sum(len(call.args[0]) for call in decode.call_args_list) < 20 * 2000


def test_text_is_released_as_soon_as_it_is_whole():
    codec, _ = codec_and_size("byte level")
    stream = Detokenizer(codec, continues_text=False)
    assert list(map(stream.push, codec.encode("the 𝄞"))) == ["the", " ", "", "", "", "𝄞"]


def test_byte_tokens_are_released_as_soon_as_they_are_whole():
    codec, _ = codec_and_size("byte fallback")
    stream = Detokenizer(codec, continues_text=False)
    assert list(map(stream.push, codec.encode("a\n\n🦒"))) == ["a", "\n", "\n", "", "", "", "🦒"]


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_the_bytes_of_tokens_join_to_the_text(kind):
    codec, _ = codec_and_size(kind)
    text = " a\xad🦒 你\ufffd\x00\x7f"
    assert b"".join(map(codec.token_bytes, codec.encode(text))) == text.encode()


@settings(max_examples=500)
@given(
    pieces=st.lists(st.tuples(st.text("ab", max_size=3), st.none()) | st.sampled_from([("<a>", ""), ("<b>", "M")])),
    stops=st.lists(st.text("ab<>", min_size=1, max_size=4), min_size=1, max_size=2),
    stop_text=st.sampled_from([StopText.LEFT_OUT, StopText.KEPT]),
)
def test_stop_strings_see_the_tokens_that_come_out_as_something_else(pieces, stops, stop_text):
    said = "".join(text for text, _ in pieces)
    plain = StopFilter(stops, stop_text)
    length = len(plain.push(said) + plain.flush())
    expected = ""
    for text, stand_in in pieces:
        kept = text[: max(0, length)]
        length -= len(text)
        if stand_in is None or stand_in == text:
            expected += kept
        elif kept == text:
            expected += stand_in
    aware = TokenAwareStopFilter(stops, stop_text)
    assert "".join(aware.push(*piece) for piece in pieces) + aware.flush() == expected
    assert aware.stopped_at == plain.stopped_at


@settings(max_examples=500)
@given(st.lists(st.text("abc", max_size=4), max_size=8), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_cut_at_the_same_place_however_the_text_is_divided(pieces, stops):
    text = "".join(pieces)
    stop_filter = StopFilter(stops)
    released = ""
    for piece in pieces:
        released += "" if stop_filter.stopped_at else stop_filter.push(piece)
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    if (end := next(ends, None)) is not None:
        text = text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    assert (released + stop_filter.flush(), bool(stop_filter.stopped_at)) == (text, end is not None)


def test_prompts_get_the_ids_that_transformers_gives(smol):
    import transformers

    codec = Codec.from_plan(preflight(smol).plan.model)
    theirs = transformers.AutoTokenizer.from_pretrained(smol)
    messages = [
        {"role": role, "content": text}
        for role, text in (("user", "你好 🙂"), ("assistant", " Hi.\n"), ("user", "2+2?"))
    ]
    ours = codec.encode(codec.render(messages), add_special_tokens=False)
    assert ours == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert codec.encode("naïve  café\n") == theirs.encode("naïve  café\n")


def test_a_chat_gets_one_bos_and_a_completion_gets_one_too():
    from tokenizers.processors import TemplateProcessing

    tokenizer = byte_fallback_tokenizer()
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    codec = Codec(tokenizer, ChatTemplate("{{ bos_token }}{{ messages[0].content }}", {"bos_token": "<s>"}))
    prompt = codec.render([{"role": "user", "content": "a"}])
    assert codec.encode(prompt, add_special_tokens=False).count(1) == codec.encode("a").count(1) == 1


def test_templates_have_the_usual_helpers_and_no_way_out_of_the_sandbox():
    source = "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    assert ChatTemplate(source, {}).render([{"z": "<é>", "a": 1}, {}]) == '{"z": "<é>", "a": 1}'
    with pytest.raises(ChatError, match="roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}).render([])
    with pytest.raises(ChatError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render([])
