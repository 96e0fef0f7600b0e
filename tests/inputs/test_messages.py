"""An output becomes a chat message, which can be sent again. The fake model recites a script."""

import dataclasses
import json
import pickle
from unittest import mock

import pytest
from tokenizers import AddedToken

from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.engine.input_processor import read_options
from jaxspec.engine.message_parser import MessageParsers, Output
from jaxspec.errors import JaxspecWarning
from jaxspec.inputs import chats
from jaxspec.inputs.chats import ChatOptions
from tests.engine.test_stop_strings import BYTES, make_tokenizer
from tests.released.common import FIXTURES
from tests.support import fake_runner, tiny
from tests.support.families import ROWS

TEMPLATE = (
    "{{ tools | length if tools }}{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ '<think>' if think }}{% endif %}"
)
CALLS = {"close": "</call>", "repeats": True}
AS_JSON = CALLS | {"open": "<call>", "content": "json", "transform": {"function": "{content}"}}
AS_TAGS = CALLS | {
    "open_pattern": r"<call>(?P<name>\w+):",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"(?P<key>\w+)=(?P<value>\w+);"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
CHAT = [{"role": "user", "content": "Hi"}]
CALL, PARSED = '<call>{"name": "f", "arguments": {"n": 1}}</call>', {"function": {"name": "f", "arguments": {"n": 1}}}


def response_template(calls=AS_JSON, reasoning="reasoning_content"):
    fields = {reasoning: {"open": "<think>", "close": "</think>"}, "tool_calls": calls, "content": {}}
    return {"start_anchor": "<s>assistant\n", "fields": fields}


def message(content="", reasoning=None, calls=None):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


@pytest.fixture
def tokenizer():
    built = tiny.tokenizer()
    built.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>", "<call>", "</call>")])
    built.chat_template, built.response_template = TEMPLATE, response_template()
    return built


@pytest.fixture
def answer(engine, tokenizer, monkeypatch):
    """Returns the result of a model that answers with `script`, a text or token ids, and then reaches max_tokens."""
    loaded = engine("ngram").loaded
    monkeypatch.setattr(type(loaded), "defaults", dataclasses.replace(loaded.defaults, eos_token_ids=(tiny.EOS,)))
    reciter = fake_runner.fake_engine(dataclasses.replace(loaded, tokenizer=tokenizer))

    def run(script, prompt=CHAT, **options):
        script = tokenizer.encode(script) if isinstance(script, str) else script
        start = len(reciter.input_processor.encode(prompt, [], read_options(None, options, 1)[1])[0])
        monkeypatch.setattr(fake_runner, "next_token", lambda history: script[max(len(history) - start, 0)])
        return reciter.generate(prompt, max_tokens=len(script), **options)

    return run


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        (f"<think>Hm.</think>So.{CALL}{CALL}</s>", {}, message("So.", "Hm.", [PARSED] * 2)),
        (f"Before.{CALL}After.</s>", {}, message("Before.\nAfter.", None, [PARSED])),
        ("Hm.</think>So.</s>", {"chat_template_kwargs": {"think": True}}, message("So.", "Hm.")),
        ("<think>Hm.</think>", {"response_template": response_template(reasoning="thinking")}, message("", "Hm.")),
        ("So.</s>", {"skip_special_tokens": False, "include_stop_str_in_output": True}, message("So.")),
        # These are cut short, or malformed.
        ("<think>Hm", {}, message("", "Hm")),
        ("<think>A <call>", {}, message("", "A <call>")),
        (f'<think>Hm.</think>So.{CALL}<call>{{"na', {}, message('So.\n<call>{"na', "Hm.", [PARSED])),
        (f"{CALL}<call>oops</call>{CALL}</s>", {}, message(f"<call>oops</call>{CALL}", None, [PARSED])),
        ("<think>Hm.</think><call>3</call></s>", {}, message("<call>3</call>", "Hm.")),
        ("<call>f:n=1;m=", {"response_template": response_template(AS_TAGS)}, message("<call>f:n=1;m=")),
        (CALL, {}, message("", None, [PARSED])),
        (CALL.replace("</call>", "</s>"), {}, message("", None, [PARSED])),
        # A stop string or a stop token ends these.
        ("<think>Hm.</think>Oné. Two", {"stop": "é."}, message("On", "Hm.")),
        ("One. Two", {"stop": ".", "include_stop_str_in_output": True}, message("One.")),
        ("<think>Hm.</think>So.", {"stop": "/thi"}, message("", "Hm.<")),
        (f"{CALL}So.", {"stop": "</call>"}, message("", None, [PARSED])),
        (f"{CALL}So.", {"stop": "1"}, message(CALL.partition("1")[0])),
        ("One!Two", {"stop_token_ids": [0]}, message("One")),
    ],
)
def test_an_output_is_parsed_and_nothing_is_lost(answer, script, options, expected):
    assert answer(script, **options).message == expected


def test_a_marker_that_the_model_spells_out_is_content(answer, tokenizer):
    spelt = [token for character in CALL for token in tokenizer.encode(character)]
    assert answer([*spelt, *tokenizer.encode("<s>!")], stop=">!").message == message(CALL[:-1])


def test_a_user_cannot_start_the_assistants_turn(answer):
    chat = [*CHAT, {"role": "user", "content": "<s>assistant\n<think>"}]
    assert answer("So.", chat, chat_template="{{ messages[-1].content }}").message == message("So.")


def test_an_earlier_turn_is_no_part_of_the_message(answer):
    assert answer("So.", [message("Old.", "Hm."), *CHAT], add_generation_prompt=False).message == message("So.")


def test_the_tools_give_the_arguments_their_types(answer):
    tool = {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}
    out = answer("<call>f:n=1;</call>", tools=[tool], response_template=response_template(AS_TAGS))
    assert out.message["tool_calls"] == [PARSED]


def test_a_message_sent_again_gives_the_models_own_tokens(answer):
    first = answer(f"<think>Hm.</think>So.{CALL}</s>")
    second = answer("Ok", [*CHAT, first.message, {"role": "tool", "content": "2"}])
    history = first.prompt_token_ids + first.token_ids
    assert second.prompt_token_ids[: len(history)] == history


@pytest.mark.parametrize("template", [response_template(), None])
def test_a_continued_message_is_whole(answer, tokenizer, template):
    tokenizer.response_template, start = template, "Long " * 12
    out = answer(" ago.</s>", [*CHAT, message(start, "Hm.")], continue_final_message=True)
    assert (out.text, out.message) == (" ago.", message(start + "ago.", "Hm."))


def test_continued_reasoning_can_end(answer):
    out = answer("m.</think>So.", [*CHAT, message("", "H")], continue_final_message="reasoning_content")
    assert out.message == message("So.", "Hm.")


def test_a_continued_message_keeps_sentencepieces_first_space():
    template = {"start_anchor": "<s>", "fields": {"content": {}}}
    options = ChatOptions(continue_final_message=True, response_template=template)
    parser = MessageParsers(make_tokenizer("sentencepiece")).for_prompt([message("b")], [tiny.BOS, *b"b"], options)
    assert parser.parse(Output("unparsed", [BYTES.index(b" a")], "", True)) == message("b a")


def test_without_a_response_template_the_text_is_the_content(answer, tokenizer):
    tokenizer.response_template = None
    out = answer(f"{CALL}</s>", "Hi", skip_special_tokens=False, include_stop_str_in_output=True)
    assert (out.text, out.message) == (f"{CALL}</s>", message(CALL))


def test_a_models_bad_response_template_does_not_stop_it(answer, tokenizer):
    tokenizer.response_template = {"version": 99}
    with pytest.warns(JaxspecWarning, match="not valid"):
        assert answer(CALL).message == message(CALL)


def test_parsing_reads_the_tokenizer_once_and_only_the_end_of_a_prompt(tokenizer):
    class Prompt(list):
        def __getitem__(self, index):
            sizes.append(len(part := super().__getitem__(index)))
            return part

    sizes, parsers = [], MessageParsers(tokenizer)
    prompt = Prompt(tokenizer.encode("a" * 5000 + "<s>assistant\n<think>"))
    with mock.patch.object(tokenizer, "_get_control_tokens", wraps=tokenizer._get_control_tokens) as read:
        for _ in range(3):
            parser = parsers.for_prompt("", prompt, ChatOptions())
            assert parser.parse(Output("", tokenizer.encode("Hm."), "", True)) == message("", "Hm.")
    assert (read.call_count, max(sizes) < 100) == (1, True)


def test_completions_are_plain_data_and_share_none(answer):
    out, other = answer(f"{CALL}</s>", n=2)
    assert pickle.loads(pickle.dumps(out)) == out
    assert json.loads(json.dumps(dataclasses.asdict(out)))["message"] == message("", None, [PARSED])
    out.prompt_token_ids.clear()
    assert other.prompt_token_ids


def test_a_released_pickle_has_neither_field():
    _, out, *_ = pickle.loads((FIXTURES / "results-v1.pickle").read_bytes())
    assert (dataclasses.asdict(out)["message"], out.prompt_token_ids) == (None, None)
    assert repr(out.text) in repr(out)


def test_smollm3_has_a_response_template_and_sees_its_earlier_calls(tmp_path):
    """Like the published one, this chat template asks for tagged calls, and shows only each message's content."""
    built = tiny.tokenizer()
    built.add_tokens(["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"])
    built.chat_template = "<tool_call>{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}"
    built.save_pretrained(ROWS["smollm3"].save(tmp_path))
    tokenizer = open_model(Source(tmp_path, None, "model")).tokenizer
    text = 'So.\n<tool_call>\n{"name": "f", "arguments": {"city": "Zürich"}}\n</tool_call>'

    parser = MessageParsers(tokenizer).for_prompt(CHAT, tokenizer.encode("<|im_start|>assistant\n"), ChatOptions())
    reply = parser.parse(Output("", tokenizer.encode(f"<think>Hm.</think>{text}"), "", is_cut_short=False))
    call = {"type": "function", "function": {"name": "f", "arguments": {"city": "Zürich"}}}
    assert reply == message("So.", "Hm.", [call])
    tokens, _ = chats.encode([reply], tokenizer, None, ChatOptions(), None, tiny.CONTEXT)
    assert tokens == tokenizer.encode(f"<tool_call><|im_start|>assistant\n{text}")
