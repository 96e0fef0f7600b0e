"""Stop strings, `min_tokens` and streams, against a plain reference. The fake model recites a script."""

import dataclasses
import itertools
import random
from unittest import mock

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers.convert_slow_tokenizer import bytes_to_unicode

import jaxspec
from jaxspec import SamplingParams
from jaxspec.engine.detokenizer import Detokenizer
from jaxspec.engine.output_processor import OutputProcessor
from jaxspec.scheduler.request import Request, RequestOutput
from tests.support import fake_runner, tiny

SPECIAL = {tiny.BOS: "<s>", tiny.EOS: "</s>"}
WORDS = [b"ab", b"ba", b" a", b"abs", "é".encode()]
# Only a byte-level vocabulary has tokens that start or end inside a character.
FRAGMENTS = [b"a\xc3", b"\xa9b", b"\xa9\xc3", b"\xf0\x9f", b"\x98\x80a"]
BYTES = [*(bytes([byte]) for byte in range(256)), b"<s>", b"</s>", *WORDS, *FRAGMENTS]
PROMPT = list(b"Q:")


def make_tokenizer(kind):
    """Returns a tokenizer in which token i stands for BYTES[i]."""
    if kind == "byte-level":
        names, decoder = ["".join(map(bytes_to_unicode().get, one)) for one in BYTES], decoders.ByteLevel()
    else:
        names = [f"<0x{one[0]:02X}>" if one[0] > 127 and len(one) == 1 else one.decode() for one in BYTES[:263]]
        names = [name.replace(" ", "▁") for name in names]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        decoder = decoders.Sequence(steps)
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.decoder = decoder
    core.add_special_tokens(list(SPECIAL.values()))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


TOKENIZERS = {kind: make_tokenizer(kind) for kind in ("byte-level", "sentencepiece")}


@pytest.fixture(scope="module")
def recite(engine):
    """Returns the completion and the stream's pieces of a model that answers with `script`."""

    def run(script, kind="byte-level", depth=0, **options):
        loaded = dataclasses.replace(engine("ngram").loaded, tokenizer=TOKENIZERS[kind])
        reciter = fake_runner.fake_engine(loaded, depth=depth, max_batch=1)
        with mock.patch.object(fake_runner, "next_token", lambda history: script[len(history) - len(PROMPT)]):
            params = SamplingParams(max_tokens=len(script), **options)
            return reciter.generate(PROMPT, params), list(reciter.stream(PROMPT, params))

    return run


def text_of(tokens, skip, stop=""):
    """Returns the whole characters. With `skip`, the only special tokens are those that `stop` spells out."""
    kept = (token for token in tokens if not skip or token not in SPECIAL or SPECIAL[token] in stop)
    return b"".join(BYTES[token] for token in kept).decode(errors="ignore")


def visible(text, skip):
    return text.replace("<s>", "").replace("</s>", "") if skip else text


def reference(script, stops, min_tokens, skip, include):
    """Returns the text, the number of tokens and the finish reason."""
    for count in range(min_tokens + 1, len(script) + 1):
        cuts = []
        for stop in stops:
            before, now = text_of(script[: count - 1], skip, stop), text_of(script[:count], skip, stop)
            ends = range(len(before) + 1, len(now) + 1)
            matches = [now[:end] for end in ends if now[:end].endswith(stop)]
            cuts += [(visible(one.removesuffix(stop), skip), visible(one, skip)) for one in matches]
        if cuts:
            return min(cuts)[include], count, "stop"
    return text_of(script, skip), len(script), "length"


def sendable(tokens, stops, skip):
    """Returns the text without the longest ending that may still become a stop string."""
    cuts = [text_of(tokens, skip)]
    for stop in stops:
        now = text_of(tokens, skip, stop)
        cuts += [visible(now[: len(now) - size], skip) for size in range(1, len(stop)) if now.endswith(stop[:size])]
    return min(cuts, key=len)


def texts(most):
    letters = st.sampled_from([*"aabbs é😀", *SPECIAL.values()])
    return st.lists(letters, min_size=1, max_size=most).map("".join)


@settings(max_examples=300)
@given(kind=st.sampled_from(list(TOKENIZERS)), text=texts(24), stops=st.lists(texts(3), max_size=3), data=st.data())
def test_random_text_ends_and_streams_as_the_reference_says(recite, kind, text, stops, data):
    script, rest, size = [], text.encode(), len(TOKENIZERS[kind])
    while rest:
        fitting = [token for token in range(size) if rest.startswith(BYTES[token]) and BYTES[token] != b"<"]
        script.append(data.draw(st.sampled_from(fitting[::-1])))
        rest = rest.removeprefix(BYTES[script[-1]])
    min_tokens, depth = data.draw(st.integers(0, len(script))), data.draw(st.sampled_from([0, 3]))
    skip, include = data.draw(st.booleans()), data.draw(st.booleans())
    options = {"skip_special_tokens": skip, "include_stop_str_in_output": include}
    out, pieces = recite(script, kind, depth, stop=stops, min_tokens=min_tokens, **options)
    text, count, reason = reference(script, stops, min_tokens, skip, include)
    assert out.message["content"] == text
    assert (out.text, out.token_ids, out.finish_reason) == (text, script[:count], reason)
    assert (
        "".join(span.text for span in out.spans) == "".join(span.text for one in pieces for span in one.spans) == text
    )
    sent, tokens = "", []
    for piece in pieces:
        sent, tokens = sent + piece.text, tokens + piece.token_ids
        assert sent == (text if piece.completion else sendable(tokens, [] if include else stops, skip))
    assert tokens == out.token_ids


def test_a_stop_string_before_min_tokens_never_counts_later(recite):
    assert recite(list(b"a.bcdefghij"), min_tokens=3, stop=[".", "ghi"])[0].text == "a.bcdef"


@pytest.mark.parametrize(
    ("options", "text", "count"),
    [
        ({"stop": "</s>"}, "a\n", 3),
        ({"stop": "\n</s>"}, "a", 3),
        ({"stop": "\n</s>", "stop_token_ids": [tiny.EOS]}, "a", 3),
        ({"stop": "\nb"}, "a", 4),
        ({"stop": ["s", "<"]}, "a\nb", 4),
    ],
)
def test_a_special_token_counts_for_a_stop_string_that_spells_it_out(recite, options, text, count):
    out, _ = recite([*b"a\n", tiny.EOS, *b"b"], **options)
    assert (out.text, len(out.token_ids)) == (text, count)


@pytest.mark.parametrize(
    ("last", "skip", "include", "text"),
    [
        (ord("."), True, False, "a"),
        (ord("."), True, True, "a."),
        (tiny.EOS, True, True, "a"),
        (tiny.EOS, False, False, "<s>a"),
        (tiny.EOS, False, True, "<s>a</s>"),
    ],
)
def test_a_stop_token_is_in_the_text_only_if_it_is_included(recite, last, skip, include, text):
    options = {"skip_special_tokens": skip, "include_stop_str_in_output": include}
    out, pieces = recite([tiny.BOS, *b"a", last, *b"b"], stop_token_ids=[last], **options)
    assert out.text == "".join(piece.text for piece in pieces) == text


@pytest.mark.parametrize("logprobs", [None, 1])
def test_a_streams_logprobs_join_to_the_completions(logprobs):
    request = Request(PROMPT, SamplingParams(stop="de", logprobs=logprobs), max_length=99)
    processor, pieces = OutputProcessor(request, TOKENIZERS["byte-level"], 3), []
    for step in b"a", b"bcd", b"efg":
        request.append(RequestOutput(list(step), logprobs=[(-token, {token: -token}) for token in step]))
        pieces.append(processor.next_piece())
    for one, kept in zip([*pieces, pieces[-1].completion], [b"a", b"bcd", b"e", b"abcde"], strict=True):
        assert one.logprobs == (logprobs and [-token for token in kept])
        assert one.top_logprobs == (logprobs and [{token: -token} for token in kept])


def test_a_stream_holds_back_only_what_may_start_a_stop_string(recite):
    _, pieces = recite(list(b"Hi\nOk."), stop=["\nObservation:"])
    assert [piece.text for piece in pieces] == ["H", "i", "", "", "\nOk", "."]


@pytest.mark.parametrize("name", ["stop", "stop_token_ids"])
def test_stops_may_be_an_iterator(fake, target, name):
    engine = fake()
    tokens = fake_runner.continuation([1], 40)
    end = next(index for index, token in enumerate(tokens) if engine.tokenizer.decode(token).isalnum())
    stops = [engine.tokenizer.decode(tokens[end]) if name == "stop" else tokens[end]]
    outs = engine.generate([[1], [1]], [SamplingParams(), SamplingParams()], **{name: iter(stops)})
    with fake_runner.fake_runners():
        outs += jaxspec.generate(target, [[1], [1]], **{name: iter(stops)})
    assert [out.token_ids for out in outs] == [tokens[: end + 1]] * 4


def detokenize(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer, [], PROMPT)
    for token in tokens:
        detokenizer.add(token, may_stop=True)
    detokenizer.finish(may_stop=True)
    return detokenizer.text


@pytest.mark.parametrize("seed", range(5))
def test_broken_bytes_decode_as_python_decodes_them(seed):
    rng = random.Random(seed)
    choices = [0xFF, 0x80, 0xC3, 0xEF, 0xBF, 0xBD, 0xF0, 0x9F, *range(263, 268), tiny.EOS]
    tokens = rng.choices([*choices, ord("a")], [9] * 8 + [1] * 7, k=2000)
    expected = b"".join(BYTES[token] for token in tokens if token not in SPECIAL).decode(errors="replace")
    assert detokenize(TOKENIZERS["byte-level"], tokens) == expected


@pytest.mark.parametrize(
    ("kind", "repeated"),
    [
        *itertools.product(TOKENIZERS, [[0xFF], [tiny.EOS], [0xFF, tiny.EOS], [269]]),
        ("byte-level", [0xEF, 0xBF, 0xBD]),
        ("byte-level", [BYTES.index(b"\xa9\xc3")]),
    ],
)
def test_undecodable_output_costs_linear_time(monkeypatch, kind, repeated):
    tokenizer, tokens, sizes = TOKENIZERS[kind], [*repeated * 500, *b"end"], []
    expected, decode = tokenizer.decode(tokens, skip_special_tokens=True), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: sizes.append(len(ids)) or decode(ids, **options))
    assert detokenize(tokenizer, tokens) == expected
    assert sum(sizes) < 40 * len(tokens)
