"""`bad_words` and `logits_processor` see the kept tokens and the drafts before a position, and nothing else."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from tests.support import tiny

PROMPT = "a cab"


def greedy_reference(target, prompt, count, edit):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(edit(tiny.reference_logits(target, tokens)[-1].numpy(), tokens).argmax()))
    return tokens[len(prompt) :]


def test_bad_words_ban_the_token_that_would_complete_them(engine, target):
    encode = engine().tokenizer.encode
    options = {"allowed_token_ids": encode("abc "), "max_tokens": 40, "temperature": 0}
    free = engine().generate(PROMPT, **options).text
    # The first word would be completed only together with the prompt, which does not count.
    words = [PROMPT[-2:] + free[0], free[6:9].strip(), free[20:24].strip()]

    def ban(logits, tokens):
        output = engine().tokenizer.decode(tokens[len(PROMPT) :])
        allowed = [encode(one)[0] for one in "abc " if not (output + one).endswith(tuple(words))]
        return np.where(np.isin(np.arange(tiny.VOCAB), allowed), logits, -np.inf)

    out = engine("model").generate(PROMPT, bad_words=words, **options)
    assert out.token_ids == greedy_reference(target, encode(PROMPT), 40, ban)
    assert out.text[0] == free[0]
    assert out.text != free
    assert sum(out.stats.accepted)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["x" * 17], "from 1 to 16 tokens"), (["a"] * 129, "at most 128"), ([""], "none of them empty")],
)
def test_bad_bad_words_are_refused(engine, words, message):
    with pytest.raises(jaxspec.JaxspecError, match=message):
        engine().generate(PROMPT, bad_words=words)


def by_whole_history(logits, token_ids, length, prompt_length):
    """It bans the likeliest token at times, and any stray token past `length` would change its bonus."""
    logits = jnp.where((logits == logits.max()) & ((length - prompt_length) % 3 == 0), -jnp.inf, logits)
    return logits.at[token_ids.sum() % 256].add(2)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_a_logits_processor_runs_as_it_would_token_by_token(engine, target, devices):
    prompt = tiny.prompt(20)

    def edit(logits, tokens):
        return by_whole_history(jnp.asarray(logits, jnp.float32), jnp.array(tokens), len(tokens), len(prompt))

    processed = engine("model", logits_processor=by_whole_history, tensor_parallel=devices)
    out = processed.generate(prompt, max_tokens=30, temperature=0)
    assert out.token_ids == greedy_reference(target, prompt, 30, edit)
    assert 0 < sum(out.stats.accepted) < sum(out.stats.drafted)


def test_each_engine_traces_its_processor_anew(engine):
    @dataclasses.dataclass
    class Force:
        token: int

        def __call__(self, logits, *history):
            return logits.at[self.token].set(jnp.inf)

    processor = Force(0)
    for processor.token in (5, 9):
        out = jaxspec.generate(engine().loaded, PROMPT, logits_processor=processor, max_tokens=1)
        assert out.token_ids == [processor.token]


@pytest.mark.exhaustive
def test_a_rollout_takes_both(engine):
    prompt, processed = tiny.prompt(20), engine("model", logits_processor=by_whole_history)
    options = {"max_tokens": 30, "allowed_token_ids": range(64, 68), "bad_words": ["ab", "cc"]}
    out = jaxspec.rollout(processed.loaded, [prompt], [20], [3], logits_processor=by_whole_history, **options)
    assert out.token_ids[0].tolist() == processed.generate(prompt, seed=3, **options).token_ids


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        ("a name", "must be a function"),
        (lambda token_ids, logits: logits, r"of \(logits, token_ids, length, prompt_length\)"),
        (lambda logits, token_ids, length, _: logits if length else -logits, "must be a JAX function"),
        (lambda logits, *rest: logits.argmax(), r"must return logits of shape \[270\]"),
    ],
)
def test_a_bad_logits_processor_is_refused(assert_refused, target, processor, message):
    assert_refused(target, message, logits_processor=processor)
