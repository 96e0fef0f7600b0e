"""Tests that `jaxspec check` finds each fault that is introduced on purpose, and none in a healthy drafter."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import jaxspec
from jaxspec import SamplingParams, cli
from jaxspec.bench.diagnosis.agreement import compare
from jaxspec.bench.diagnosis.causes import TRIALS, Case
from jaxspec.bench.diagnosis.result import break_even
from jaxspec.drafters.scripted import Scripted
from jaxspec.errors import JaxspecWarning
from tests.support import tiny

PROMPTS = [tiny.prompt(20, seed) for seed in range(3)]
QUICK = {"depth": 1, "chunk_tokens": 16, "max_tokens": 30}


def causes_of(target, draft, prompts=PROMPTS, **options):
    result = jaxspec.check(target, prompts, draft=draft, **QUICK | options)
    assert result.agreement.holds
    assert all(cause.advice in str(result) for cause in result.causes)
    return {cause.name: cause for cause in result.causes}


def test_the_command_reports_no_cause_for_a_perfect_drafter(target, capsys, tmp_path):
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    flags = ["--prompts", tmp_path / "prompts.txt", "--max-tokens", 25, "--temperature", 0.7, "--chunk-tokens", 16]
    assert cli.main([*map(str, ["check", target, "--draft", target, *flags, "--json"])]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["causes"], result["holds"], result["acceptance"]) == ([], True, [1] * 7)
    assert (result["agreement"]["outputs"], result["agreement"]["differences"]) == (12, [])
    assert [(one["depth"], one["tokens_per_step"]) for one in result["depths"][:4]] == [
        (1, 2),
        (2, 3),
        (4, 4.8),
        (7, 8),
    ]
    assert result["kernels"]["matmul"].startswith("cpu")


def test_no_cause_is_reported_for_a_weak_but_correct_draft(target, tmp_path):
    draft = tiny.save(tiny.disturbed(tiny.model(), 0.035), tmp_path)
    result = jaxspec.check(target, PROMPTS, draft=draft, **QUICK)
    assert result.causes == []
    assert "No usual mistake" in str(result)
    assert [bar.get_height() for bar in result.plot().axes[0].patches] == result.acceptance


def test_a_missing_chat_template_is_reported(target, engine):
    """The scripted drafter is right only for prompts that have the chat template."""
    texts = ["Why?", "Say more."]
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = [tiny.tokenizer().apply_chat_template(chat, return_dict=False) for chat in chats]
    drafter = Scripted([one + engine().generate(one, max_tokens=30).token_ids for one in prompts])
    assert causes_of(target, drafter, chats) == {}
    for given, options in (texts, {}), (chats, {"raw": True}):
        causes = causes_of(target, drafter, given, **options)
        assert [(name, cause.acceptance > 0.9) for name, cause in causes.items()] == [("chat template", True)]


def test_a_draft_for_another_target_is_reported(target, tmp_path):
    assert [*causes_of(target, tiny.save(tiny.model(seed=1), tmp_path))] == ["other target"]


@pytest.mark.exhaustive
def test_a_head_trained_for_other_weights_is_reported(pair, tmp_path):
    tuned = tiny.save(tiny.disturbed(tiny.model()), tmp_path)
    with pytest.warns(JaxspecWarning, match="whose weights differ"):
        assert "records other weights" in causes_of(tuned, pair("trained head").draft)["other target"].advice


def test_a_wrong_rope_base_is_reported(target, tmp_path):
    draft = tiny.clone(target, tmp_path)
    tiny.edit_json(draft / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 100})
    causes = causes_of(target, draft)
    assert [*causes] == ["rope base"]
    assert "Set rope_theta to 10,000" in causes["rope base"].advice
    assert causes["rope base"].acceptance > 0.9


def test_trying_a_rope_base_on_dflash_equals_setting_it_in_the_config(pair, tmp_path):
    def rotaries(drafter):
        return [layer.mixer.config.rotary.frequencies for layer in drafter.layers]

    fixed = tiny.clone(pair("dflash").draft, tmp_path)
    tiny.edit_json(fixed / "config.json", rope_theta=10_000)
    trial = next(TRIALS["rope base"](Case(pair("dflash").engine(), PROMPTS, [], SamplingParams())))
    assert "is 300. Set rope_theta to 10,000" in trial.advice
    np.testing.assert_allclose(rotaries(trial.drafter), rotaries(pair("dflash").engine(fixed).loaded.drafter), 1e-5)


@pytest.mark.exhaustive
def test_a_context_past_the_drafts_limit_is_reported(tmp_path):
    """The draft has the target's weights but no sliding window, so the two agree only on a short context."""
    window = {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 0}
    target = tiny.save(tiny.model("qwen2", **window), tmp_path / "target")
    draft = tiny.save(tiny.model("qwen2", max_position_embeddings=48), tmp_path / "draft")
    causes = causes_of(target, draft, [tiny.prompt(100, seed) for seed in range(4)], max_tokens=20)
    assert [(name, cause.acceptance > 0.9) for name, cause in causes.items()] == [("context limit", True)]


@pytest.fixture(scope="module")
def counting_pair(tmp_path_factory):
    """Returns a target that counts modulo 40, and an EAGLE-3 draft that is fitted exactly to its layer 2's input."""
    folder, model, tokens = tmp_path_factory.mktemp("counting"), tiny.model(num_hidden_layers=4), torch.arange(40)

    def head_for(states, ahead):
        return (torch.linalg.pinv(states) @ torch.eye(tiny.VOCAB)[(tokens + ahead) % 40]).T.contiguous()

    for index, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data *= 2**index  # Otherwise the next layer's input would work nearly as well.
    with torch.no_grad():
        states = model(tokens[None], output_hidden_states=True).hidden_states
    model.lm_head.weight.data = head_for(states[-1][0], 1)

    tensors = {f"midlayer.{name}": 0 * weight for name, weight in model.model.layers[0].state_dict().items()}
    tensors |= {f"midlayer.self_attn.{x}_proj.weight": torch.zeros(n, 96) for x, n in (("q", 64), ("k", 32), ("v", 32))}
    tensors |= {
        "midlayer.hidden_norm.weight": torch.ones(48),
        "norm.weight": torch.ones(48),
        "fc.weight": torch.eye(48),
    }
    tensors["lm_head.weight"] = head_for(torch.nn.functional.normalize(states[2][0]), 2)
    model.config.save_pretrained(draft := folder / "draft")
    tiny.edit_json(draft / "config.json", architectures=["LlamaForCausalLMEagle3"])
    save_file(tensors, draft / "model.safetensors")
    return tiny.save(model, folder / "target"), draft


@pytest.mark.parametrize(("layer", "advice"), [(2, None), (1, "Raise each"), (3, "Lower each")])
@pytest.mark.exhaustive
def test_feature_layers_that_are_off_by_one_are_reported(counting_pair, layer, advice):
    target, draft = counting_pair
    tiny.edit_json(draft / "config.json", eagle_aux_hidden_state_layer_ids=[layer])
    causes = causes_of(target, draft, [[0, 1], [20, 21]])
    assert [*causes] == (["feature layers"] if advice else [])
    assert all(advice in cause.advice and cause.acceptance > 0.9 for cause in causes.values())


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_difference_is_measured_against_plain_decoding(engine, temperature):
    """The margin equals the logit bias at which plain decoding switches to the other token."""
    prompt, params = PROMPTS[0], SamplingParams(max_tokens=4, temperature=temperature, seed=3, logprobs=0)
    expected = engine().generate(prompt, params)
    wrong = dataclasses.replace(expected, token_ids=[*expected.token_ids[:2], 5, 5])
    agreement = compare(engine(), [prompt], params, [expected], [(4, [wrong])])
    (found,) = agreement.differences
    assert (found.position, found.is_near_tie, agreement.holds) == (2, False, False)
    assert "NOT a near tie" in str(agreement)
    for excess, token in (-1e-3, expected.token_ids[2]), (1e-3, 5):
        biased = engine().generate(prompt + expected.token_ids[:2], params, logit_bias={5: found.margin + excess})
        assert biased.token_ids[0] == token

    drifted = dataclasses.replace(expected, logprobs=np.add(expected.logprobs, 0.01).tolist())
    assert not compare(engine(), [prompt], params, [expected], [(4, [drifted])]).holds


def test_a_difference_at_a_tie_is_not_a_fault(tmp_path):
    model = tiny.chain([1, 2])
    model.lm_head.weight.data[3] = model.lm_head.weight.data[2]
    plain, params = jaxspec.Engine(tiny.save(model, tmp_path), None), SamplingParams(max_tokens=1, logprobs=0)
    expected = plain.generate([1], params)
    agreement = compare(plain, [[1]], params, [expected], [(4, [dataclasses.replace(expected, token_ids=[3])])])
    assert agreement.holds
    assert ": a near tie." in str(agreement)


def test_the_break_even_acceptance_follows_from_depth_and_step_cost():
    assert [break_even(1, 1.25), break_even(2, 1.75), break_even(1, 0.9)] == pytest.approx([0.25, 0.5, 0])
    assert break_even(1, 2.5) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [({"draft": None}, "needs a draft"), ({"top_p": 0.5}, "top_p"), ({"prompts": [[9999]]}, "Record 0")],
)
def test_bad_input_is_refused(target, options, message):
    with pytest.raises(jaxspec.JaxspecError, match=message):
        jaxspec.check(target, **options)
