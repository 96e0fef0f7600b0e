"""Outputs match their grammar, and are the same with any drafter. The tiny tokenizer has a token for each byte."""

import json
import re

import jsonschema
import numpy as np
import pytest
import transformers
from llguidance import LLMatcher, LLParserLimits

import jaxspec
from jaxspec import SamplingParams
from jaxspec.errors import JaxspecWarning
from jaxspec.structured import compiler
from tests.conftest import cases
from tests.support import tiny
from tests.support.contract import check_against_solo_plain
from tests.support.schemas import SCHEMAS, Pet

PATTERN = r"id=[0-9]{3}, tags: (ab|cd){1,4}; done [a-z ]{6}"
GRAMMARS = [{"json": Pet}, {"regex": PATTERN}, None, {"choice": ["yes", "no", "yes, but", "néant"]}]
PARAMS = [SamplingParams(structured_outputs=one, temperature=0.8, seed=1, top_k=50, max_tokens=88) for one in GRAMMARS]
PROMPTS = [tiny.prompt(length, seed=length) for length in (20, 37, 3, 16)]


def with_eos(folder, destination):
    """Returns a copy of a tiny checkpoint that has the tiny tokenizer and an EOS token."""
    tiny.tokenizer().save_pretrained(folder := tiny.clone(folder, destination))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    return folder


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    return with_eos(target, tmp_path_factory.mktemp("eos"))


def build(model, draft, **options):
    engine = jaxspec.Engine(model, draft, **tiny.USUAL | {"max_batch": 4} | options)
    engine.core.buckets.min_batch = 4  # Every batch then runs the same programs.
    return engine


@pytest.fixture(scope="module")
def plain(model):
    return build(model, None)


@pytest.fixture(scope="module")
def speculative(model, draft):
    return build(model, draft)


@pytest.fixture(scope="module")
def thinker(model, draft, tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder := tiny.clone(model, tmp_path_factory.mktemp("thinker")))
    return build(folder, draft, logits_processor=think_for_six_tokens)


def test_each_kind_matches_in_a_mixed_batch_and_equals_plain_decoding(speculative, plain):
    pet, tags, free, choice = check_against_solo_plain(speculative, plain, PROMPTS, PARAMS)
    assert [out.finish_reason for out in (pet, tags, choice)] == ["stop"] * 3
    assert Pet.model_validate_json(pet.text)
    assert pet.text.startswith('{"name": "')
    assert re.fullmatch(PATTERN, tags.text)
    assert choice.text in GRAMMARS[3]["choice"]
    assert free.token_ids == plain.generate(PROMPTS[2], PARAMS[2]).token_ids


def test_greedy_tokens_are_the_likeliest_that_the_pattern_allows(speculative, model):
    out = speculative.generate(PROMPTS[0], structured_outputs={"regex": "[a-m]{6}[0-9]{6}"}, temperature=0)
    logits = tiny.reference_logits(model, PROMPTS[0] + out.token_ids)[len(PROMPTS[0]) - 1 :]
    for index, allowed in enumerate(["abcdefghijklm"] * 6 + ["0123456789"] * 6):
        assert out.text[index] == allowed[logits[index, speculative.tokenizer.encode(allowed)].argmax()]
    assert out.token_ids[12:] == [tiny.EOS]


DRAFTERS = ["ngram", "mtp", "self", "assistant", "dflash", "eagle3", "recurrent model", "trained head"]
DRAFTERS += ["dspark, rnn", "dflash2"]


@pytest.mark.filterwarnings("ignore:.*whose weights differ")
@pytest.mark.parametrize("name", cases(DRAFTERS, ["ngram", "eagle3"]))
def test_every_drafter_gives_the_same_tokens(pair, name, tmp_path):
    model = with_eos(pair(name).target, tmp_path)
    outs = check_against_solo_plain(build(model, pair(name).draft), build(model, None), PROMPTS, PARAMS)
    assert re.fullmatch(PATTERN, outs[1].text)
    assert outs[1].stats.tokens_per_step > 1.5


SETUPS = {
    "preempted": {"cache_tokens": 128},
    "automatic depth": {"depth": "auto"},
    "four devices": {"tensor_parallel": 4},
    "depth 1": {"depth": 1},
    "depth 7, xla": {"depth": 7, "kernels": "xla"},
    "automatic depth, xla": {"depth": "auto", "kernels": "xla"},
}


@pytest.mark.parametrize("setup", cases(SETUPS, ["preempted", "four devices"]))
def test_depth_preemption_and_devices_change_no_token(model, draft, plain, setup):
    outs = check_against_solo_plain(build(model, draft, **SETUPS[setup]), plain, PROMPTS, PARAMS)
    if setup == "preempted":  # The requests cannot all have kept their pages.
        assert sum(map(len, PROMPTS)) + sum(len(out.token_ids) for out in outs) > 2 * 128


def test_forced_tokens_are_drafts_that_cannot_miss(speculative):
    out = speculative.generate(PROMPTS[0], structured_outputs={"regex": "[ab] is the answer to it\\."}, temperature=0)
    assert [span.mark for span in out.spans] == ["plain"] + ["forced"] * 22
    assert out.stats.tokens_by_step == [5, 5, 5, 5, 2]
    assert "forced by the grammar" in out._repr_html_()


def test_a_perfect_draft_model_stays_perfect_after_tokens_that_it_did_not_propose(model):
    """Wherever the draft's unmasked guess for a free letter is allowed, it must be the target's choice."""
    options = {"temperature": 1, "seed": 2, "allowed_token_ids": [*range(64, 90), tiny.EOS]}  # These are the letters.
    engine = build(model, model)
    out = engine.generate(PROMPTS[0], structured_outputs={"regex": "([a-z]{2}qqq[a-z]zzzz){6}"}, **options)
    assert len(out.text) == 60
    assert sum(out.stats.drafted) == sum(out.stats.accepted)
    assert out.stats.tokens_per_step > 4


def test_only_a_pydantic_class_forbids_further_keys_by_default(plain):
    def has_further_keys(schema, **settings):
        bias = {plain.tokenizer.encode(",")[0]: 30}
        out = plain.generate(
            "a", structured_outputs={"json": schema, **settings}, logit_bias=bias, max_tokens=90, seed=0
        )
        return "," in out.text.partition('"age"')[2]

    assert has_further_keys(Pet.model_json_schema())
    assert has_further_keys(Pet, disable_additional_properties=False)
    assert not has_further_keys(Pet)
    assert not has_further_keys(Pet.model_json_schema(), disable_additional_properties=True)


def test_whitespace_is_fixed_unless_a_pattern_frees_it(plain):
    def text(**settings):
        schema = SCHEMAS["a version"]
        bias = dict.fromkeys(plain.tokenizer.encode(" \n"), 30)
        return plain.generate("a", structured_outputs={"json": schema, **settings}, logit_bias=bias, seed=0).text

    assert re.fullmatch(r'\{"schema": "v2", "stable": (true|false)\}', text())
    assert re.fullmatch(r'\{"schema":"v2","stable":(true|false)\}', text(disable_any_whitespace=True))
    spaced = text(whitespace_pattern="[ \n]{1,2}")
    assert re.match(r'\{\s\s"schema"\s\s:', spaced)
    jsonschema.validate(json.loads(spaced), SCHEMAS["a version"])


@pytest.mark.parametrize("grammar", ['start: "(" start ")" | /[0-9]/', 'root ::= "(" root ")" | [0-9]'])
def test_a_grammar_may_be_lark_or_gbnf(plain, grammar):
    options = {"structured_outputs": {"grammar": grammar}, "logit_bias": {plain.tokenizer.encode("(")[0]: 6}}
    texts = [out.text for out in plain.generate("a", n=4, seed=0, **options)]
    assert all(re.fullmatch(r"\(*\d\)*", text) and text.count("(") == text.count(")") for text in texts)
    assert max(map(len, texts)) > 3


def test_limits_and_stops_go_with_a_grammar(speculative):
    def generate(**options):
        out = speculative.generate("a", structured_outputs={"regex": "abcdefgh(ij)?"}, temperature=0, **options)
        return out.text, out.finish_reason

    assert generate(max_tokens=3) == ("abc", "length")
    assert generate(stop="ef") == ("abcd", "stop")
    assert generate(min_tokens=40, logit_bias={tiny.EOS: 50}) == ("abcdefghij", "stop")
    assert generate(allowed_token_ids=speculative.tokenizer.encode("abc")) == ("abc", "error")
    tiny.assert_no_page_is_held(speculative)


def test_a_matcher_that_fails_ends_only_its_request(model, draft, plain, monkeypatch):
    """This grammar has more rules in play after its third letter than the lowered limit allows."""
    limits = LLParserLimits(max_items_in_row=20)
    monkeypatch.setattr(compiler, "LLMatcher", lambda *args, **options: LLMatcher(*args, **options, limits=limits))
    rules = "\n".join(f'r{index}: "x" r{index} | "{index}"' for index in range(30))
    grammar = f"start: /[ab]/ /[cd]/ /[ef]/ /[gh]/ ({' | '.join(f'r{index}' for index in range(30))})\n{rules}"
    params = [SamplingParams(structured_outputs={"grammar": grammar}, temperature=0), PARAMS[2]]
    failed, other = check_against_solo_plain(build(model, draft), build(model, None), PROMPTS[:2], params)
    assert (failed.finish_reason, other.error) == ("error", None)
    assert "The grammar's matcher failed" in failed.error
    assert 2 <= len(failed.text) <= 4


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("Q", {}, "<think>.{5}</think>\\s{0,2}(yes|no)"),
        ("Q<think>\n", {}, ".{6}</think>\\s{0,2}(yes|no)"),
        ("Q<think>\n</think>\n\n", {}, "yes|no"),
        ("<think></think></s>Q", {}, "<think>.{5}</think>\\s{0,2}(yes|no)"),
        ("Q", {"reasoning": False}, "yes|no"),
        ("Q<think>\n", {"reasoning": False}, "</think>\\s{0,2}(yes|no)"),
    ],
)
def test_a_reasoning_model_may_think_first(thinker, prompt, settings, expected):
    engine, (start, end) = thinker, thinker.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    letters = engine.tokenizer.encode("abcdyesno \n")
    options = {"allowed_token_ids": [*letters, start, end, tiny.EOS], "logit_bias": {start: 50}, "temperature": 0}
    out = engine.generate(prompt, structured_outputs={"choice": ["yes", "no"], **settings}, **options)
    assert re.fullmatch(expected, out.text, re.S), out.text
    thought, _, answer = out.text.removeprefix("<think>").rpartition("</think>")
    assert (out.message["reasoning_content"] or "", out.message["content"]) == (thought.strip(), answer.strip())


@pytest.mark.parametrize(("prompt", "start"), [("Q<s>", "\n<think>"), ("Q<s>\n", "<think>")])
def test_a_newline_may_come_between_a_roles_token_and_the_thought(thinker, prompt, start):
    bias = dict(zip(thinker.tokenizer.encode("\n<think>"), (60, 50), strict=True))
    out = thinker.generate(prompt, structured_outputs={"choice": ["yes"]}, logit_bias=bias, temperature=0)
    assert out.text.startswith(start)
    assert (out.message["reasoning_content"], out.message["content"]) == ("", "yes")


def test_tools_beside_a_schema_get_a_warning(plain):
    options = {"chat_template": "{{ tools | length }}{{ messages[0].content }}", "tools": [{"name": "f"}]}
    with pytest.warns(JaxspecWarning) as caught:
        plain.generate([{"role": "user", "content": "a"}], structured_outputs={"choice": ["a"]}, **options)
    assert any("cannot call its tools" in str(one.message) for one in caught)


def test_text_that_spells_an_added_token_is_written_as_text(speculative):
    assert speculative.generate("a", structured_outputs={"json": {"const": "a</s>b"}}).text == '"a</s>b"'
    assert speculative.generate("a", structured_outputs={"choice": ["<s>😀\n"]}).text == "<s>😀\n"


def test_thousands_of_choices_and_an_empty_one(speculative):
    choices = [f"w{index}" for index in range(3000)]
    assert speculative.generate("a", structured_outputs={"choice": choices}).text in choices
    assert not speculative.generate("a", structured_outputs={"choice": ["", "x"]}, logit_bias={tiny.EOS: 50}).text


def test_a_sentencepiece_tokenizer_adds_no_space_to_forced_text():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁ab"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=[("a", "b"), ("▁", "ab")])
    constraint = compiler.GrammarCompiler(tokenizer, 270, (2,)).constraint({"choice": ["ab ab!"]}, [1])
    assert tokenizer.convert_ids_to_tokens(constraint.walk([], most=8).tokens) == ["ab", "▁ab", "<0x21>"]


def think_for_six_tokens(logits, token_ids, length, prompt_length):
    return logits.at[259].add(100 * (length - prompt_length - 5.5))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "cannot be used.*uniqueItems"),
        ({"json": {"type": "strng"}}, "cannot be used.*strng"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be used"),
        ({"json": {"$ref": "#/$defs/missing"}}, "cannot be used"),
        ({"json": {"properties": {"a": {"maxlength": 3}}}}, "'maxlength' at #/properties/a. Is it 'maxLength'"),
        ({"json": nested(70)}, "nested more than 64 levels"),
        ({"json": "{"}, "must be a JSON schema or a Pydantic class"),
        ({"json": int}, "must be a JSON schema or a Pydantic class"),
        ({"json": {"name": "f", "parameters": {"type": "object"}}}, "Pass its 'parameters'"),
        ({"json": {"name": "string", "age": "integer"}}, "would allow anything"),
        ({"json": [1]}, "must be an object"),
        ({"type": "object"}, "looks like a schema"),
        (Pet, "must be a dict such as"),
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"regx": "a"}, "Did you mean 'regex'"),
        ({"regex": "(?=a)b"}, "The regex in structured_outputs cannot be used"),
        ({"regex": "a", "whitespace_pattern": " "}, "cannot have whitespace_pattern beside regex"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "ab"}, "one or more strings"),
        ({"grammar": "start: missing"}, "The grammar in structured_outputs cannot be used.*missing"),
        ({"choice": ["a"], "reasoning": True}, "has no </think> token"),
    ],
)
def test_a_bad_grammar_is_refused_before_anything_runs(plain, compilations, option, message):
    with pytest.raises(jaxspec.JaxspecError, match=f"(?s){message}"):
        plain.generate(["a", "b"], structured_outputs=option)
    assert not compilations
    tiny.assert_no_page_is_held(plain)


def test_a_grammar_needs_an_end(engine):
    with pytest.raises(jaxspec.JaxspecError, match="no EOS token"):
        engine().generate("a", structured_outputs={"json_object": True})
    with pytest.raises(jaxspec.JaxspecError, match="ignore_eos cannot go with"):
        SamplingParams(structured_outputs={"regex": "a"}, ignore_eos=True)


@pytest.mark.real_weights
@pytest.mark.optimised_code
@pytest.mark.parametrize("samples", [1, pytest.param(10, marks=pytest.mark.exhaustive)])
def test_smollm2s_samples_pass_their_schemas(samples):
    engine = jaxspec.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", "ngram", depth=3, max_context=256)
    engine.core.buckets.min_batch = engine.max_batch
    tasks = [*SCHEMAS.items()] * samples
    chats = [[{"role": "user", "content": f"Give {what} as JSON."}] for what, _ in tasks]
    options = {"temperature": 1, "max_tokens": 64}
    params = [SamplingParams(structured_outputs={"json": one}, seed=at, **options) for at, (_, one) in enumerate(tasks)]
    outs = engine.generate(chats, params)
    for out, (_, schema) in zip(outs, tasks, strict=True):
        if out.finish_reason != "length":
            jsonschema.validate(json.loads(out.text), schema, format_checker=jsonschema.FormatChecker())
    print(f"{sum(out.finish_reason == 'length' for out in outs)} of {len(outs)} were cut.")
    assert np.mean([out.finish_reason == "stop" for out in outs]) > 0.8
