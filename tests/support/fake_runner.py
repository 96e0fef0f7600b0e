"""A model runner whose programs are plain Python, for tests of the host side. It compiles nothing.

The fake model's next token is a hash of the tokens that it reads back from the request's pages. A wrong page table, a
page that is shared too early or a stale snapshot therefore changes the output, as it would on a device.
"""

import zlib
from unittest import mock

import numpy as np

import jaxspec
from jaxspec.config import PAGE_SIZE, EngineConfig
from jaxspec.decoding.step import FINISH_REASONS, StepOutput
from jaxspec.engine.model_runner import ModelRunner
from jaxspec.sampling.sampler import Logprobs
from tests.support import tiny

CHUNK_SECONDS, STEP_SECONDS, DRAFT_SECONDS = 0.05, 0.01, 0.001


def next_token(tokens):
    return zlib.crc32(np.array(tokens, np.int32).tobytes()) % 256


def continuation(prompt, count):
    """Returns the tokens that the fake model must generate."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeRunner(ModelRunner):
    """`batches` lists what was dispatched. Each step accepts `accepts` drafts, or a varying number if that is None."""

    accepts = None

    def __init__(self, models, cache_config, *args):
        super().__init__(models, cache_config, *args)
        self.batches, self.now, self.has_snapshots = [], 0.0, cache_config.spare_slots > 0
        self.reset()

    def reset(self):
        self.rows, self.pages, self.recurrent_states = {}, {}, {}

    def dispatch(self, batch):
        self.batches.append(batch)
        return super().dispatch(batch)

    def wait_for(self, future):
        self.now += CHUNK_SECONDS if future.batch.spans else STEP_SECONDS + DRAFT_SECONDS * future.batch.depth

    def clock(self):
        return self.now

    def run(self, program, *args, **static):
        return getattr(self, program.__name__)(*args, **static)

    def admit(self, slot, row):
        self.rows[slot] = row._replace(tokens=row.tokens[: row.length].tolist())

    def copy_slot(self, source, destination):
        self.recurrent_states[destination] = self.recurrent_states[source]

    def catch_up(self, batch, bucket):
        pass

    def score_prompt(self, hidden, following, top):
        return Logprobs(-1.0 * following, np.zeros((*following.shape, top), int), np.zeros((*following.shape, top)))

    def prefill(self, batch, starts, audio, bucket):
        results = []
        for slot, table, start in zip(batch.slots, batch.page_table, starts, strict=True):
            results.append(([], None))
            if row := self.rows.get(slot):
                token = self._forward(slot, table, start, end := min(start + bucket.width, len(row.tokens)))
                if end == len(row.tokens):
                    results[-1] = self._append(slot, token)
        return _output(results, 1, [0] * len(results))

    def decode(self, batch, bucket):
        results, drafted, depth = [], [], bucket.width - 1 if batch.most_drafts is None else int(batch.most_drafts)
        for slot, table in zip(batch.slots, batch.page_table, strict=True):
            row, tokens, reason = self.rows.get(slot), [], None
            is_live = row is not None and not row.finished
            drafted.append(min(depth, row.max_length - len(row.tokens) - 1) if is_live else 0)
            if is_live:
                accepts = len(row.tokens) % bucket.width if self.accepts is None else self.accepts
                for position in range(len(row.tokens), len(row.tokens) + drafted[-1]):
                    self._write(table, position, -1)  # Rejected drafts leave their keys behind too.
            while is_live and not reason and len(tokens) <= min(accepts, drafted[-1]):
                new, reason = self._append(slot, self._forward(slot, table, len(row.tokens) - 1, len(row.tokens)))
                tokens += new
            results.append((tokens, reason))
        return _output(results, bucket.width, drafted)

    def _forward(self, slot, table, start, end):
        tokens = self.rows[slot].tokens
        for position in range(start, end):
            self._write(table, position, tokens[position])
        history = [self.pages.get((table[at // PAGE_SIZE], at % PAGE_SIZE), -1) for at in range(end)]
        if self.has_snapshots:
            assert not start or self.recurrent_states[slot] == history[:start], "The slot has another prefix's state."
            self.recurrent_states[slot] = history
        return next_token(history)

    def _write(self, table, position, token):
        assert table[position // PAGE_SIZE], "The request has no page for this position."
        self.pages[table[position // PAGE_SIZE], position % PAGE_SIZE] = token

    def _append(self, slot, token):
        (row := self.rows[slot]).tokens.append(token)
        reason = "stop" if row.is_stop[token] else "length" if len(row.tokens) == row.max_length else None
        self.rows[slot] = row._replace(finished=reason is not None)
        return [token], reason


def _output(results, width, drafted):
    tokens = np.array([[*tokens, *[0] * (width - len(tokens))] for tokens, _ in results])
    counts = np.array([len(tokens) for tokens, _ in results])
    reasons = np.array([FINISH_REASONS.index(reason) for _, reason in results])
    return StepOutput(tokens, counts, np.array(drafted), np.maximum(counts - 1, 0), reasons, None)


def fake_runners():
    """Returns a context in which every new engine gets a `FakeRunner`."""
    return mock.patch("jaxspec.engine.core.ModelRunner", FakeRunner)


def fake_engine(loaded, **options):
    with fake_runners():
        return jaxspec.Engine.from_models(loaded, EngineConfig(**tiny.USUAL | options))
