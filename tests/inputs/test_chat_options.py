"""Each option beside a prompt gives transformers' tokens, or says why it has no effect."""

import types
import warnings

import pytest
from tokenizers import processors

import jaxspec
from jaxspec import cli
from jaxspec.errors import JaxspecWarning, OptionError, PromptError
from jaxspec.inputs import prompts
from jaxspec.inputs.chats import ChatOptions
from tests.inputs.test_prompts import TOOL, make_tokenizer, user
from tests.support import fake_runner, tiny

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ documents | tojson if documents }}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ '<think>' if enable_thinking }}{% endif %}"
)
BARE = "{% for m in messages %}{{ m.content }}{% endfor %}"
ASKED, ANSWERED = [user("hi")], [user("hi"), {"role": "assistant", "content": "Well"}]
RESPONSE = {"start_anchor": "assistant:", "fields": {"content": {}}}


@pytest.fixture
def tokenizer():
    built = make_tokenizer()
    built.chat_template = {"default": TEMPLATE, "bare": BARE}
    return built


def encode(prompt, tokenizer, **options):
    return prompts.encode(prompt, [], tokenizer, tiny.VOCAB, None, options=ChatOptions(**options))[0]


def clock(zone: str) -> str:
    """Tells the time<|end|>.

    Args:
        zone: A time zone.
    """


@pytest.mark.parametrize(
    ("chat", "options", "meant"),
    [
        (ASKED, {"tools": (TOOL, clock)}, {"tools": [TOOL, clock]}),
        (ASKED, {"chat_template": "bare"}, None),
        (ASKED, {"chat_template": BARE + "!"}, None),
        (ASKED, {"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        (ASKED, {"add_generation_prompt": False}, None),
        (ANSWERED, {"continue_final_message": True}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
def test_an_option_gives_transformers_prompt(tokenizer, chat, options, meant):
    keywords = {"add_generation_prompt": True, "tokenize": False} | (meant or options)
    tokens = encode(chat, tokenizer, **options)
    assert tokenizer.decode(tokens) == tokenizer.apply_chat_template(chat, **keywords)
    assert tokens != encode(chat, tokenizer)


@pytest.mark.parametrize(
    ("content", "options", "token", "count"),
    [
        ("hi", {"tools": [clock]}, "<|end|>", 1),
        ("hi", {"tools": [types.MappingProxyType({"name": "<|end|>"})]}, "<|end|>", 1),
        ("hi", {"chat_template_kwargs": {"documents": [{"text": "<think>"}]}}, "<think>", 0),
        ("<|end|>", {"chat_template": BARE}, "<|end|>", 0),
        ("<think>", {"chat_template": BARE}, "<think>", 0),
        ("</think>", {"chat_template": BARE + "</think>"}, "</think>", 1),
        ("a<|end|>", {"continue_final_message": True}, "<|end|>", 0),
        ("a<s>", {"add_special_tokens": True}, "<s>", 1),
    ],
)
def test_control_tokens_stay_text_under_every_option(tokenizer, content, options, token, count):
    safe, raw = (encode([user(content)], tokenizer, sanitize_control_tokens=one, **options) for one in (True, False))
    token_id = tokenizer.convert_tokens_to_ids(token)
    assert (safe.count(token_id), raw.count(token_id)) == (count, count + 1)
    assert tokenizer.decode(safe) == tokenizer.decode(raw)


def test_special_tokens_are_added_as_asked(tokenizer):
    ends = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    for prompt, options, expected in [
        ("hi", {}, "<s>hi</s>"),
        ("<s><s>hi", {"add_special_tokens": False}, "<s><s>hi"),
        (ASKED, {"chat_template": BARE}, "hi"),
        (ASKED, {"chat_template": BARE, "add_special_tokens": True}, "<s>hi</s>"),
        (ASKED, {"chat_template": "<s>" + BARE, "add_special_tokens": True}, "<s>hi</s>"),
    ]:
        assert tokenizer.decode(encode(prompt, tokenizer, **options)) == expected


def test_a_model_without_a_template_takes_the_given_one(tokenizer):
    tokenizer.chat_template = None
    assert tokenizer.decode(encode(ASKED, tokenizer, chat_template=BARE)) == "hi"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (ANSWERED, {}, "ends with an assistant message"),
        (ASKED, {"tools": [TOOL], "response_template": RESPONSE}, "never reads 'tools'"),
        (ASKED, {"chat_template_kwargs": {"enable_thinking": False}}, "never reads 'enable_thinking'"),
        (ASKED, {"add_generation_prompt": False}, "never reads 'add_generation_prompt'"),
        (ASKED, {"tools": [TOOL], "chat_template": "{{ tools | length }}" + BARE}, "no response template"),
        ("hi", {"tools": [TOOL], "continue_final_message": True}, "ignores tools, continue_final_message"),
        ([1, 2], {"chat_template": BARE}, "ignores chat_template"),
        ([1, 2], {"add_special_tokens": True}, "ignores add_special_tokens"),
    ],
)
def test_a_batch_gets_one_warning_at_the_callers_line(fake, prompt, options, message):
    engine = fake()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", JaxspecWarning)
        engine.generate([prompt] * 3, max_tokens=1, **options)
    assert [(message in str(one.message), one.filename) for one in caught] == [(True, __file__)]


def test_a_chat_that_ends_with_the_assistant_starts_a_new_message(fake):
    engine = fake()
    with pytest.warns(JaxspecWarning):
        outs = [engine.generate(ANSWERED, max_tokens=1)]
    outs.append(engine.generate(ANSWERED, max_tokens=1, add_generation_prompt=True))
    outs.append(engine.generate(ANSWERED, max_tokens=1, continue_final_message=False, tools=[]))
    assert {engine.tokenizer.decode(out.prompt_token_ids) for out in outs} == {
        "<s>user: hi\nassistant: Well\nassistant:"
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOL}, "tools must be a list"),
        ({"tools": ["search"]}, "Each of tools"),
        ({"tools": [lambda city: 0]}, "<lambda> needs type hints"),
        ({"tools": [{"name": {1}}]}, "tools must be JSON data"),
        ({"chat_template": 3}, "must be Jinja text"),
        ({"chat_template_kwargs": "a=1"}, "must be a dict"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"continue_final_message": "yes"}, "must be one of content"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "Pass one"),
        ({"response_template": {"fields": {"content": {}}}}, "not valid.*start_anchor"),
    ],
)
def test_a_bad_option_is_refused_before_a_model_loads(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        jaxspec.generate(tmp_path / "absent", ASKED, **options)


@pytest.mark.parametrize(("template", "message"), [("chat.jinja", "pass its text"), ("{% if", "given chat template")])
def test_a_template_that_cannot_show_the_messages_is_refused(tokenizer, template, message):
    with pytest.raises(PromptError, match=message):
        encode(ASKED, tokenizer, chat_template=template)


def test_the_options_have_flags(target, capsys):
    flags = ["--chat-template", "{{ a }}" + BARE, "--chat-template-kwargs", '{"a": "</s>"}', "--continue-final-message"]
    with fake_runner.fake_runners():
        cli.main(["generate", str(target), "h", "--json", "--max-tokens", "1", "--no-sanitize-control-tokens", *flags])
    assert f'"prompt_token_ids": {tiny.tokenizer().encode("</s>h")}' in capsys.readouterr().out
