"""Tests that training runs the same forward pass as inference, and that it raises acceptance."""

import itertools
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec import JaxspecError, train_head
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.errors import JaxspecWarning
from jaxspec.train import initial
from jaxspec.train.teacher import Task, Teacher
from jaxspec.train.unroll import unroll
from tests.conftest import cases
from tests.oracles.targets import reference
from tests.oracles.trained_head import final_states, read_weights
from tests.support import pairs, tiny
from tests.support.checkpoints import FIXTURE
from tests.support.steering import check_draft_logits

HEAD_FIXTURE = Path(__file__).parents[1] / "fixtures" / "head-v1"
HEADS = ["trained head", "mtp", "mtp, moe", "mtp, two steps, tied", "mtp, mimo, three steps", "mtp, nemotron"]
HEADS += ["mtp, nemotron, latent, two long steps", "mtp, deepseek"]
DEPTH, ROWS = 4, 80


def training_forward(pair):
    """Returns an oracle for `check_draft_logits`. It also checks the subsampled rounds that the loss uses."""
    head = initial.Start.of(pair.draft, open_model(Source(pair.target, None, "model"))).head
    graph, weights = nnx.split(head.steps)
    subsampled = [ROWS // 2 ** max(depth + 1 - len(head.steps), 0) for depth in range(DEPTH)]

    @jax.jit
    def run(*inputs):
        return [[*unroll(nnx.merge(graph, weights), *inputs, widths)] for widths in ([ROWS] * DEPTH, subsampled)]

    model, own = reference(pair.target), head.vocabulary.lm_head
    embeddings = model.get_input_embeddings().weight.detach().numpy()
    table = model.lm_head.weight.detach().numpy() if own is None else np.asarray(own.weight[...])
    ids = np.arange(len(table)) if own is None else np.asarray(own.token_ids[...])

    def oracle(tokens, drafts):
        text, states = np.resize(tokens + drafts, ROWS + DEPTH), final_states(pair.target, tokens)
        whole, partial = run(embeddings[text][None], np.resize(states, (1, ROWS, states.shape[1])))
        for all_rounds, last_rounds in zip(whole, partial, strict=True):
            np.testing.assert_allclose(last_rounds, all_rounds[:, -last_rounds.shape[1] :], atol=1e-4)
        logits = np.full(len(embeddings), -np.inf)
        logits[ids] = table @ np.asarray(whole[len(drafts)])[0, len(tokens) - 2]
        return logits

    return oracle


@pytest.mark.parametrize("name", cases(HEADS, ["trained head"]))
def test_the_training_forward_gives_the_drafters_logits_at_each_depth(pair, name):
    check_draft_logits(pair(name)._replace(oracle=training_forward(pair(name))), DEPTH)


def test_the_teachers_hidden_states_match_transformers(target):
    teacher = Teacher(target, max_batch=2, chunk_tokens=16)
    tasks = [Task(tiny.prompt(37), 9), Task(tiny.prompt(20, seed=1), 0), Task([5], 30)]
    for task, (tokens, states) in zip(tasks, teacher.run(tasks, 0, np.inf), strict=True):
        assert len(tokens) == len(task.tokens) + max(task.new_tokens - 1, 0)
        assert tokens[: len(task.tokens)].tolist() == task.tokens
        np.testing.assert_allclose(states, final_states(target, tokens.tolist()), atol=5e-3)


def acceptance(target, head):
    prompts = [tiny.prompt(9, seed) for seed in range(8)]
    engine = jaxspec.Engine(target, head, depth=3, chunk_tokens=16)
    engine.core.buckets.min_batch = 8
    outs = engine.generate(prompts, max_tokens=100)
    return np.sum([out.stats.accepted for out in outs], 0) / np.sum([out.stats.drafted for out in outs], 0)


def test_acceptance_rises_in_real_decoding(tmp_path, capsys):
    model = tiny.model(num_hidden_layers=1)
    # Otherwise the target's next token is too chaotic for a head to learn.
    model.model.layers[0].self_attn.o_proj.weight.data *= 0.02
    target = tiny.save(model, tmp_path / "target")
    train_head(target, tmp_path / "head", steps=1)
    before = acceptance(target, tmp_path / "head")
    run = train_head(target, tmp_path / "head", steps=200, resume=True, progress=True)
    after = acceptance(target, tmp_path / "head")
    assert np.all(after > before + 0.1)
    assert run.curve[-1].loss < run.curve[1].loss
    assert "held-out acceptance by depth" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", cases(["mtp, two steps, tied", "mtp, moe", "mtp, nemotron", "speech"], ["mtp, two steps, tied"])
)
def test_init_mtp_starts_from_the_checkpoints_own_head(pair, tmp_path, name):
    """One step at the warm-up learning rate changes every weight, but only slightly."""
    own = initial.Start.of("mtp", open_model(Source(pair(name).target, None, "model"))).head
    train_head(pair(name).target, tmp_path / "head", steps=1, init="mtp", batch_size=1, draft_vocab_size=64)
    trained = read_weights(tmp_path / "head")
    for path, weight in nnx.iter_graph(own.steps):
        if isinstance(weight, nnx.Param) and "e_score_correction_bias" not in path:
            assert 0 < np.abs(trained[".".join(map(str, ("steps", *path)))] - weight[...]).max() < 0.01, path
    assert trained["vocabulary.lm_head.weight"].shape[0] == 64
    ours, plain = (
        pair(name).engine(draft, chunk_tokens=16).generate(tiny.prompt(20), max_tokens=20, seed=1)
        for draft in (tmp_path / "head", None)
    )
    tiny.assert_same(ours, plain)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["assistant", "recurrent model", "mtp, nemotron", "speech"])
def test_a_new_head_trains_for_other_families_and_a_second_run_can_start_from_it(pair, tmp_path, name):
    first = train_head(pair(name).target, tmp_path / "first", steps=8, batch_size=2)
    second = train_head(pair(name).target, tmp_path / "second", steps=1, batch_size=2, init=first.out)
    one, other = (read_weights(run.out)["steps.0.join.weight"].astype(np.float32) for run in (first, second))
    assert 0 < np.abs(one - other).max() < 0.01
    ours, plain = (
        pair(name).engine(draft, chunk_tokens=16).generate(tiny.prompt(20), max_tokens=60, seed=1)
        for draft in (second.out, None)
    )
    tiny.assert_same(ours, plain)
    assert ours.stats.accepted[0]


@pytest.mark.exhaustive
def test_the_draft_vocabulary_is_the_most_frequent_tokens_and_features_stay_in_bounds(target, tmp_path):
    """The data is endless, and the steps need several times as much as the feature file can hold."""
    common, generator = [250, 9, 131], np.random.default_rng(0)
    data = ({"text": generator.choice(common, 100, p=[0.6, 0.3, 0.1]).tolist()} for _ in itertools.count())
    run = train_head(target, tmp_path / "head", data, steps=40, batch_size=2, draft_vocab_size=3, feature_gb=2.1e-4)
    assert read_weights(run.out)["vocabulary.lm_head.token_ids"].tolist() == common
    assert run.curve[-1].tokens * 2 * 48 > 2 * 2.1e5
    assert (run.out / "training" / "features.bin").stat().st_size <= 2.1e5


def test_a_head_is_refused_by_a_target_of_another_shape_and_warns_on_other_weights(
    pair, tmp_path, assert_refused, draft
):
    head = pair("trained head").draft
    assert_refused(
        tiny.save(tiny.model(hidden_size=32), tmp_path / "narrow"), "another target.*hidden size", draft=head
    )
    assert_refused(head, "cannot run alone")
    with pytest.warns(JaxspecWarning, match="was trained for target, whose weights differ"):
        jaxspec.Engine(draft, head)


def test_a_fine_tune_of_the_mlps_alone_gives_a_warning(pair, tmp_path):
    tuned = tiny.clone(pair("trained head").target, tmp_path)
    tiny.edit_tensors(tuned, lambda tensors: [tensors[name].mul_(1.1) for name in tensors if ".mlp." in name])
    with pytest.warns(JaxspecWarning, match="whose weights differ"):
        jaxspec.Engine(tuned, pair("trained head").draft)


def test_rounding_or_converting_the_target_gives_no_warning(pair, tmp_path):
    jaxspec.convert_checkpoint(pair("trained head").target, tmp_path / "out", dtype="bfloat16")
    out = jaxspec.generate(tmp_path / "out", [1], draft=pair("trained head").draft, seed=1, temperature=3, **tiny.USUAL)
    assert out.stats.accepted[0] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "minutes"),
        ({"steps": 1.5}, "steps"),
        ({"depth": 0}, "depth"),
        ({"feature_gb": 1e-9}, "feature_gb must be at least"),
        ({"init": "mtp"}, "no MTP head to start from"),
        ({"init": pairs.FIXTURES / "eagle3-plain"}, "not a head that `jaxspec train` wrote"),
        ({"data": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"data": [[1]] * 5000 + [[tiny.VOCAB]]}, "Record 5000 of the data cannot be used"),
        ({"data": ["Hi", [{"role": "user", "content": [{"type": "image_url"}]}]]}, "Record 1 of the data cannot be"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(target, tmp_path, compilations, options, message):
    with pytest.raises(JaxspecError, match=message):
        train_head(target, tmp_path / "head", **options)
    assert (compilations, [*tmp_path.iterdir()]) == ([], [])


def test_the_version_1_head_and_training_state_still_open(tmp_path):
    """Never regenerate this fixture. It represents the folders that users have already stored."""
    expected, folder = tiny.read_json(HEAD_FIXTURE.with_suffix(".json")), tiny.clone(HEAD_FIXTURE, tmp_path)
    engine = jaxspec.Engine(FIXTURE, folder, depth=3, chunk_tokens=16)
    out = engine.generate(expected["prompt"], max_tokens=60, temperature=1, seed=1)
    assert (out.token_ids, out.stats.accepted) == (expected["token_ids"], expected["accepted"])
    shutil.rmtree(folder / "weights")
    train_head(FIXTURE, folder, resume=True, **expected["options"])
    np.testing.assert_equal(read_weights(folder), read_weights(HEAD_FIXTURE))
    run = train_head(FIXTURE, folder, resume=True, **expected["options"] | {"steps": expected["more_steps"]})
    assert run.curve[-1].loss == pytest.approx(expected["later_loss"], abs=1e-4)
