"""What every model family must do. CI compares each family's logits, and runs each other check on a few families."""

import functools

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec.decoding import programs
from tests.conftest import cases
from tests.support import tiny, weights
from tests.support.checkpoints import assert_same_engine
from tests.support.contract import FULL, FUSED, PROMPTS, check_against_solo_plain
from tests.support.families import FAMILIES, ROWS
from tests.support.gradients import check_against_pytorch, loss
from tests.support.pairs import Pair
from tests.support.steering import check_draft_logits

WITH_HEADS = [name for name, row in ROWS.items() if row.head_logits]
VARIANTS_IN_CI = {"llama, MLP biases", "gemma4 e4b", "nemotron, latent, groups, limits, biases"}
LIKE_ANOTHER = {"olmo2", "kimi k2", "nemotron", "qwen3.5"}  # Another row in CI runs all of their code.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: ROWS[name].save(tmp_path_factory.mktemp("family")))


@pytest.fixture(autouse=True)
def _release_executables_after_each_test():
    yield
    programs.jitted.cache_clear()


@pytest.mark.parametrize("kernels", cases(["auto", "xla"], ["auto"]))
@pytest.mark.parametrize("name", cases(ROWS, FAMILIES.keys() - LIKE_ANOTHER | VARIANTS_IN_CI))
def test_logprobs_match_transformers(saved, name, kernels):
    tiny.check_logprobs(saved(name), kernels=kernels, **ROWS[name].options)


@pytest.mark.parametrize("name", cases(WITH_HEADS, ["deepseek-v3"]))
def test_the_heads_logits_match_at_each_depth(saved, name):
    def oracle(tokens, drafts):
        return ROWS[name].head_logits(saved(name), tokens, drafts)[-1]

    check_draft_logits(Pair(saved(name), "mtp", oracle))


@pytest.mark.parametrize("name", cases(FAMILIES, []))
def test_speculation_changes_no_result(saved, name):
    """The drafter is the family's head, or else a 4-bit copy, which is right for some tokens and wrong for others."""
    row = FAMILIES[name]
    engine = functools.partial(jaxspec.Engine, saved(name), **tiny.USUAL, **row.options)
    speculative, plain = engine("mtp" if row.head_logits else "self"), engine(None, reuse_prefixes=False)
    for params in (FUSED, FULL):
        outs = check_against_solo_plain(speculative, plain, PROMPTS, params, max_tokens=40)
        assert 0 < sum(sum(out.stats.accepted) for out in outs) < sum(sum(out.stats.drafted) for out in outs)


@pytest.mark.parametrize("name", cases(FAMILIES, ["granite", "glm-4.7-flash"]))
def test_it_converts(saved, name, tmp_path):
    assert jaxspec.convert_checkpoint(saved(name), tmp_path / "out", verify=True).verified < 1e-4
    assert_same_engine(saved(name), tmp_path / "out")


@pytest.mark.parametrize("count", cases([2, 4], [4]))
@pytest.mark.parametrize("name", cases(FAMILIES, ["olmo3"]))
def test_it_shards(saved, name, count):
    tiny.check_logprobs(saved(name), tensor_parallel=count, **FAMILIES[name].options)


@pytest.mark.parametrize("name", cases(FAMILIES, []))
def test_it_quantises(saved, name):
    """Each precision must stay close to the exact model. With int4, speculation must change nothing."""
    prompt, options = tiny.prompt(40), {"max_tokens": 24, "logprobs": 0, "temperature": 1, "seed": 0}
    engine = functools.partial(jaxspec.Engine, saved(name), **tiny.USUAL, **FAMILIES[name].options)

    def error(out):
        exact = tiny.reference_logprobs(saved(name), prompt + out.token_ids)[39:-1][np.arange(24), out.token_ids]
        return np.median(np.abs(out.logprobs - exact))

    assert 1e-4 < error(engine(None, quantize="int8").generate(prompt, **options)) < 0.1
    plain = engine(None, quantize="int4")
    assert 4 in weights.bits_by_path(plain.loaded.target).values()
    out = plain.generate(prompt, **options)
    assert error(out) < 0.5  # Rounding gives up to 0.37 here, and unrelated logits give at least 0.7.
    tiny.assert_same(engine(saved(name), quantize="int4").generate(prompt, **options), out)


@pytest.mark.parametrize("count", cases([1, 2], [1]))
@pytest.mark.parametrize("name", cases(FAMILIES, ["llama", "qwen3.5", "nemotron", "gemma4 e2b", "deepseek-v3"]))
def test_its_gradient_matches_pytorch(saved, name, count, tmp_path):
    if FAMILIES[name].is_quantised:
        target = jaxspec.load(saved(name), None, tensor_parallel=count).target
        with pytest.raises(jaxspec.JaxspecError, match="its weights are quantised"):
            jax.grad(loss, has_aux=True, allow_int=True)(target)
    else:
        check_against_pytorch(saved(name), tmp_path / "gradient", tensor_parallel=count, **FAMILIES[name].options)


@pytest.mark.parametrize("name", cases(FAMILIES, []))
def test_it_takes_a_trained_head(saved, name, tmp_path):
    """A family that has a head of its own starts from that one."""
    row = FAMILIES[name]
    run = jaxspec.train_head(saved(name), tmp_path, steps=8, batch_size=2, init="mtp" if row.head_logits else None)
    drafted, plain = (
        jaxspec.generate(saved(name), tiny.prompt(8), draft=draft, max_tokens=100, temperature=2, seed=1, **tiny.USUAL)
        for draft in (run.out, None)
    )
    tiny.assert_same(drafted, plain)
    assert drafted.stats.accepted[0]
