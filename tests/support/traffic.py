"""Random traffic on one engine: streams that come and go, batches, and interruptions at any point."""

import itertools
from unittest import mock

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from jaxspec import SamplingParams
from tests.support import tiny

TOKENS = st.integers(0, 11)
PARAMS = st.builds(
    SamplingParams,
    max_tokens=st.integers(4, 45),
    min_tokens=st.sampled_from([0, 0, 4]),
    temperature=st.sampled_from([0, 0.1, 1]),
    top_k=st.sampled_from([0, 0, 3]),
    top_p=st.sampled_from([1, 1, 0.8]),
    min_p=st.sampled_from([0, 0, 0.1]),
    seed=st.integers(0, 2**64 - 1),
    stop=st.sampled_from([None, "e", ["x", "#"]]),
    stop_token_ids=st.lists(st.integers(0, tiny.VOCAB - 1), max_size=6),
    repetition_penalty=st.sampled_from([1, 0.5, 1.5]),
    presence_penalty=st.sampled_from([0, -2, 1]),
    frequency_penalty=st.sampled_from([0, -1, 0.5]),
    logit_bias=st.dictionaries(TOKENS, st.sampled_from([-np.inf, 3]), max_size=2),
    logprobs=st.sampled_from([None, 0, 3]),
    prompt_logprobs=st.sampled_from([None, 1]),
)
# Prompts branch off two stems, so that they share pages.
PROMPTS = st.builds(
    lambda stem, length, ending: tiny.prompt(48, stem)[:length] + ending,
    st.integers(0, 1),
    st.sampled_from([48, 33, 32, 17, 3]),
    st.lists(TOKENS, max_size=2),
)
REQUEST = st.tuples(PROMPTS, PARAMS)
HAS_STREAMS = precondition(lambda self: self.streams)


class Traffic(RuleBasedStateMachine):
    """Every result must equal that of `plain`, run alone."""

    def __init__(self, engine, plain):
        super().__init__()
        self.engine, self.plain, self.streams = engine, plain, []

    @rule(request=REQUEST)
    def open_stream(self, request):
        stream = self.engine.stream(*request)
        self.streams.append((self.plain.generate(*request), stream, []))
        self.read(-1, 1)

    @HAS_STREAMS
    @rule(index=st.integers(0, 9), count=st.sampled_from([1, 3, 99]))
    def read(self, index, count):
        expected, stream, pieces = self.streams[index := index % len(self.streams)]
        pieces += itertools.islice(stream, count)
        text, tokens = "".join(piece.text for piece in pieces), [t for piece in pieces for t in piece.token_ids]
        assert (text, tokens) == (expected.text[: len(text)], expected.token_ids[: len(tokens)])
        if pieces[-1].completion:
            assert (text, tokens) == (expected.text, expected.token_ids)
            tiny.assert_same(pieces[-1].completion, expected)
            del self.streams[index]

    @HAS_STREAMS
    @rule(index=st.integers(0, 9))
    def leave(self, index):
        self.streams.pop(index % len(self.streams))[1].close()

    @rule(requests=st.lists(REQUEST, min_size=1, max_size=5), interrupted_call=st.none() | st.integers(0, 40))
    def generate(self, requests, interrupted_call):
        calls, dispatch = itertools.count(), self.engine.core.runner.run

        def interrupt_once(*args, **static):
            results = dispatch(*args, **static)
            if next(calls) == interrupted_call:
                raise KeyboardInterrupt
            return results

        try:
            with mock.patch.object(self.engine.core.runner, "run", interrupt_once):
                outs = self.engine.generate(*map(list, zip(*requests, strict=True)))
            assert None not in outs
        except KeyboardInterrupt:
            outs = self.engine.partial_results
        for out, request in zip(outs, requests, strict=True):
            if out is not None:
                tiny.assert_same(out, self.plain.generate(*request))

    @invariant()
    def every_page_is_free_or_held_by_a_running_request(self):
        scheduler = self.engine.core.scheduler
        held = {page for running in scheduler.running for page in running.pages}
        assert (len(held) + scheduler.kv_cache.pages.available()) * 16 == self.engine.cache_tokens
        assert scheduler.kv_cache.pages.available(exclude=held) == scheduler.kv_cache.pages.available()
        assert len(scheduler.running) <= len(self.streams)

    def teardown(self):
        while self.streams:
            self.read(0, 999)
        tiny.assert_no_page_is_held(self.engine)
