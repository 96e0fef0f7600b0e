"""gpt-oss's replies become messages with its built-in response template. The fake model recites a script."""

import pytest
from tokenizers import AddedToken

from jaxspec import JaxspecError
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.engine.harmony import Harmony
from tests.inputs import test_messages
from tests.inputs.test_messages import CHAT, message
from tests.oracles.checkpoints import write
from tests.support import tiny

# The tiny tokenizer's EOS token, </s>, stands in for <|return|>.
SPECIAL = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"
TEMPLATE = (
    "{{ tools | length if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
HEADER, ARGUMENTS = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>", '{"n": 1}<|call|>'
CALLS = [{"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}]


answer = test_messages.answer


@pytest.fixture
def tokenizer(tmp_path):
    built = tiny.tokenizer()
    built.add_tokens([AddedToken(token, special=True, normalized=False) for token in SPECIAL])
    built.chat_template = TEMPLATE
    built.save_pretrained(write(tmp_path, {"model_type": "gpt_oss", "num_hidden_layers": 2}, {}, with_tokenizer=False))
    return open_model(Source(tmp_path, None, "model")).tokenizer


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{THOUGHT}{FINAL}1 < 2, to=x.</s>", message("1 < 2, to=x.", "Hm.")),
        (f"{THOUGHT}{THOUGHT}{FINAL}So.</s>", message("So.", "Hm.\nHm.")),
        ("<|channel|>final <|constrain|>json<|message|>{}</s>", message("{}")),
        (f"{THOUGHT}{HEADER}{ARGUMENTS}", message("", "Hm.", CALLS)),
        (f" to=functions.f<|channel|>commentary json<|message|>{ARGUMENTS}", message("", None, CALLS)),
        (f"<|channel|>analysis to=functions.f code<|message|>{ARGUMENTS}", message("", None, CALLS)),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{HEADER}{ARGUMENTS}", message("Wait.", None, CALLS)),
        # These are cut short, or malformed.
        ("<|channel|>analysis<|message|>Hm", message("", "Hm")),
        (THOUGHT[:-4], message("", "Hm.")),
        (f"{THOUGHT}<|channel|>fin", message("", "Hm.")),
        (f"{THOUGHT} to=funct", message("", "Hm.")),
        (f'{THOUGHT}{HEADER}{{"n', message(f'{HEADER}{{"n', "Hm.")),
        ("So.</s>", message("So.")),
    ],
)
def test_a_reply_is_parsed(answer, script, expected):
    assert answer(script, tools=[{"name": "f"}]).message == expected


def test_an_earlier_answer_is_no_part_of_the_message(answer):
    assert answer(f"{FINAL}So.", [*CHAT, message("Old.")], add_generation_prompt=True).message == message("So.")


def test_a_call_may_end_at_its_stop_token(answer, tokenizer):
    out = answer(f"{HEADER}{ARGUMENTS}More", stop_token_ids=tokenizer.encode("<|call|>"))
    assert out.message == message("", None, CALLS)


def test_a_call_ends_the_reply_without_a_generation_config(tokenizer, tmp_path):
    eos = open_model(Source(tmp_path, None, "model")).generation_defaults.eos_token_ids
    assert tokenizer.convert_tokens_to_ids("<|call|>") in eos


def test_markers_that_are_spelt_out_are_content(answer, tokenizer):
    spelt = [token for character in THOUGHT for token in tokenizer.encode(character)]
    assert answer([*tokenizer.encode(FINAL), *spelt]).message == message(THOUGHT)


def test_a_continued_message_is_whole(answer):
    out = answer(" ago.</s>", [*CHAT, message("Very long " * 4)], continue_final_message=True)
    assert out.message == message("Very long " * 4 + " ago.")


def test_a_schema_is_refused_where_a_header_must_come_first(answer, tokenizer):
    with pytest.raises(JaxspecError, match=r"Harmony format needs a header.*continue_final_message=True"):
        answer("Yes", structured_outputs={"choice": ["Yes"]})
    check, header = Harmony.of(tokenizer).check_grammar, tokenizer.encode(NEXT)
    check({"choice": ["Yes"]}, answer("Yes", [*CHAT, message()], continue_final_message=True).prompt_token_ids)
    check({"choice": ["Yes"]}, tokenizer.encode("Plain text"))
    check({"grammar": 'start: <|channel|> "final" <|message|> "Yes"'}, header)


def test_the_reasoning_behind_a_call_goes_back_to_the_model(answer, tokenizer):
    template = "{% for message in messages %}{{ message.thinking }}{% endfor %}"
    out = answer("So.", [message("", "Hm.", CALLS), {"role": "tool", "content": "2"}], chat_template=template)
    assert tokenizer.decode(out.prompt_token_ids) == "Hm."
