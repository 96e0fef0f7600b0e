"""The programs that run on the device: the decode step, prefill, and the small programs that manage slots."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, DraftState, Proposal, Verified
from jaxspec.errors import OptionError
from jaxspec.layers.kv_cache import holds_history_in_slots
from jaxspec.models.base import Audio, Cache, Target
from jaxspec.outputs.completion import FinishReason
from jaxspec.sampling.logits_processor import LogitsProcessor
from jaxspec.sampling.sampler import Logprobs, Sampler, SamplerOutput
from jaxspec.sampling.sequences import Sequences
from jaxspec.sampling_params import SamplerMode
from jaxspec.scheduler.kv_cache_manager import PrefixCacheConfig

FINISH_REASONS: tuple[FinishReason | None, ...] = (None, "stop", "length", "error")


class Models(NamedTuple):
    target: Target
    drafter: Drafter


class State(NamedTuple):
    """All device state that lasts from one step to the next. It is donated, so it is updated in place."""

    sequences: Sequences
    cache: Cache
    draft: DraftState


class Batch(NamedTuple):
    slots: jax.Array  # [batch]: each row's slot, which is out of range for a padding row
    page_table: jax.Array  # [batch, table_width]
    most_drafts: jax.Array | None = None  # []: a limit that lets a decode program run a lower depth than its own
    masks: jax.Array | None = None  # uint8 [batch, positions, vocab / 8]: what the rows' grammars allow, as bits
    own_drafts: jax.Array | None = None  # [batch]: with masks, how many leading drafts the drafter itself proposed


@dataclasses.dataclass(frozen=True)
class Bucket:
    """The static arguments that, together with the batch size, select a compiled program."""

    width: int  # The target runs this many tokens of each row: depth + 1, or a row of a prompt chunk.
    mode: SamplerMode = SamplerMode.FUSED
    top_logprobs: int = 0  # The FULL mode returns this many top logprobs per position. Other modes return none.
    deepest: int = 0  # This is the greatest depth that any step of the engine may have.
    hidden_states: bool = False  # If true, a decode step returns the target's hidden states. Prefill always does.
    processed_logprobs: bool = False  # If true, logprobs come after the bias, penalties, temperature and filters.
    logits_processor: LogitsProcessor | None = None
    proposed: bool = True  # If false, `verify` gets only the drafts that a grammar forces, and the drafter did not run.


class StepOutput(NamedTuple):
    """The results that the host reads after a step."""

    tokens: jax.Array  # [batch, width]
    counts: jax.Array  # [batch]: how many of each row's tokens are output tokens
    drafted: jax.Array  # [batch]: how many drafts were verified
    accepted: jax.Array  # [batch]: how many leading drafts equal the target's tokens
    finish_reasons: jax.Array  # [batch]: indices into FINISH_REASONS
    logprobs: Logprobs | None  # [batch, width, ...]
    hidden_states: jax.Array | None = None  # [batch, width, hidden]: the target's, after its final norm


def init_state(models: Models, cache_config: CacheConfig) -> State:
    sequences = Sequences.empty(cache_config.slots, cache_config.max_context, models.target.vocab_size)
    return State(sequences, models.target.init_cache(cache_config), models.drafter.init_state(cache_config))


def prefix_cache_config(models: Models, cache_config: CacheConfig) -> PrefixCacheConfig | None:
    """Returns None for a drafter whose state may depend on having observed every token."""
    paged = dataclasses.replace(cache_config, pages=1)  # Without a page, every layer would look like a sliding one.
    state, drafter = jax.eval_shape(lambda: init_state(models, paged)), models.drafter
    if drafter.lookahead is None and jax.tree.leaves(state.draft):
        return None
    parts = jax.tree.leaves(state, is_leaf=holds_history_in_slots)
    return PrefixCacheConfig(drafter.lookahead or 0, drafter.lag, any(map(holds_history_in_slots, parts)))


def decode(models: Models, state: State, batch: Batch, *, bucket: Bucket) -> tuple[State, StepOutput]:
    """Runs one speculative decoding step, which adds from 1 to `bucket.width` tokens to every unfinished row.

    A batch with a grammar runs the two halves as separate programs, because the host must see the drafts to mask them.
    """
    state, proposal = propose(models, state, batch, bucket=bucket)
    return verify(models, state, batch, proposal, bucket=bucket)


@jax.named_scope("propose")
def propose(models: Models, state: State, batch: Batch, *, bucket: Bucket) -> tuple[State, Proposal]:
    """Returns up to `bucket.width - 1` drafts for each row."""
    drafter, context, depth = models.drafter, _context(models.target, state, batch, bucket), bucket.width - 1
    proposal, draft_state, cache = _no_drafts(context.rows), state.draft, state.cache
    if depth:
        if batch.masks is not None and drafter.rests:  # It has not run the tokens that a grammar forced.
            draft_state = drafter.catch_up(draft_state, context, bucket.deepest + 1)
        proposal, draft_state, cache = drafter.propose_in_cache(draft_state, context, depth)
    return State(state.sequences, cache, draft_state), _clip_proposal(proposal, context, depth)


def verify(
    models: Models, state: State, batch: Batch, proposal: Proposal, *, bucket: Bucket
) -> tuple[State, StepOutput]:
    """Runs the target on the drafts, keeps those that it would have chosen itself, and tells the drafter."""
    (target, drafter), (_, cache, draft_state) = models, state
    context = _context(target, state, batch, bucket)
    rows, proposed = context.rows, bucket.width > 1 and bucket.proposed

    with jax.named_scope("verify"):
        tokens = jnp.concatenate([rows.read(rows.length - 1, 1), proposal.tokens], axis=1)
        view = context.view(rows.length - 1, jnp.minimum(proposal.counts + 1, rows.room))
        features, cache, pending = target(tokens, cache, view, drafter.taps)
        choice = context.sampler.choose(target.head, features.hidden, proposal.tokens)
    with jax.named_scope("accept"):
        sequences, output = _accept(state.sequences, context, bucket, choice, proposal, ~rows.finished)
    with jax.named_scope("commit"):
        cache = target.commit(cache, pending, view, output.counts)
    with jax.named_scope("observe"):
        kept = view._replace(counts=output.counts)
        verified = Verified(kept, tokens, choice.tokens, features, proposed, own_drafts=batch.own_drafts)
        if proposed or not drafter.rests:
            draft_state = drafter.observe(draft_state, dataclasses.replace(context, cache=cache), verified)
    if bucket.hidden_states:
        output = output._replace(hidden_states=features.hidden)
    return State(sequences, cache, draft_state), output


def prefill(
    models: Models, state: State, batch: Batch, starts: jax.Array, audio: Audio | None = None, *, bucket: Bucket
) -> tuple[State, StepOutput]:
    """Runs a chunk of prompt tokens, from the positions starts [batch]. A row that ends its prompt samples a token.

    A chunk is one wide row, or is packed: several prompts share it, and each takes a run of narrow rows. Each layer
    writes all rows' keys before it attends, so a row sees the rows before it through their pages.

    `audio` covers one position more than the chunk, because the drafter is given the input that follows each position.
    """
    target, drafter = models
    context = _context(target, state, batch, bucket)
    rows = context.rows
    view = context.view(starts, jnp.where(rows.finished, 0, jnp.minimum(rows.length - starts, bucket.width)))
    if len(starts) > 1:
        continues = jnp.pad(batch.slots[1:] == batch.slots[:-1], (1, 0))
        # Only a request's last row may write to its slot, so the others get the slot of a padding row.
        slots = jnp.where(jnp.roll(continues, -1), len(state.sequences.length), batch.slots)
        view, context = view._replace(continues=continues), dataclasses.replace(context, slots=slots)

    with jax.named_scope("verify"):
        tokens = rows.read(starts, bucket.width)
        chunk_audio, following_audio = (jax.tree.map(lambda x, i=i: x[:, i : i + bucket.width], audio) for i in (0, 1))
        features, cache, pending = target(tokens, state.cache, view, drafter.taps, chunk_audio)
    with jax.named_scope("sample"):
        ends_prompt = view.positions(bucket.width) == rows.length[:, None] - 1  # [batch, width]
        last = jnp.where(ends_prompt[..., None], features.hidden, 0).sum(axis=1, keepdims=True)
        empty = _no_drafts(rows)
        choice = context.sampler.choose(target.head, last, empty.tokens)
        sequences, output = _accept(state.sequences, context, bucket, choice, empty, ends_prompt.any(axis=1))
    with jax.named_scope("commit"):
        cache = target.commit(cache, pending, view, view.counts)
    with jax.named_scope("observe"):
        following = jnp.where(ends_prompt, choice.tokens, rows.read(starts + 1, bucket.width))
        verified = Verified(view, tokens, following, features, proposed=False, following_audio=following_audio)
        draft_state = drafter.observe(state.draft, dataclasses.replace(context, cache=cache), verified)
    hidden_states = features.hidden.reshape(1, tokens.size, -1)  # The rows of a packed chunk are joined.
    return State(sequences, cache, draft_state), output._replace(hidden_states=hidden_states)


def catch_up(models: Models, state: State, batch: Batch, *, bucket: Bucket) -> tuple[State, None]:
    """Runs the drafter over the tokens that it skipped during steps of depth 0. See `Drafter.rests`."""
    context = _context(models.target, state, batch, bucket)
    return state._replace(draft=models.drafter.catch_up(state.draft, context, bucket.width)), None


def score_prompt(
    models: Models, state: State, hidden: jax.Array, following: jax.Array, *, top: int
) -> tuple[State, Logprobs]:
    """Returns the logprobs of the tokens `following` [batch, width], given a chunk's final hidden states."""
    head = models.target.head
    return state, Logprobs.of(head.local_logits(hidden, models.target.vocab_size), following, top, head)


def admit(models: Models, state: State, slot: jax.Array, request: Sequences) -> tuple[State, None]:
    """Writes a request's tokens and options to a slot. The arrays of `request` have no row axis."""
    request = request._replace(serial=state.sequences.serial.max() + 1)
    sequences = jax.tree.map(lambda stored, new: stored.at[slot].set(new), state.sequences, request)
    return state._replace(sequences=sequences), None


def copy_slot(models: Models, state: State, source: jax.Array, destination: jax.Array) -> tuple[State, None]:
    """Copies sliding windows and recurrent states from one slot to another, to take or restore a snapshot."""

    def copy(part: Any) -> Any:
        return part.copy_slot(source, destination) if holds_history_in_slots(part) else part

    return jax.tree.map(copy, state, is_leaf=holds_history_in_slots), None


def _context(target: Target, state: State, batch: Batch, bucket: Bucket) -> Context:
    rows = state.sequences.gather(batch.slots)
    sampler = Sampler(rows, bucket.mode, target.head.compute.kernels, batch.masks, bucket.logits_processor)
    return Context(target, state.cache, rows, batch.slots, batch.page_table, sampler, bucket.deepest, batch.most_drafts)


def _no_drafts(rows: Sequences) -> Proposal:
    return Proposal(rows.tokens[:, :0], jnp.zeros_like(rows.length))


def _clip_proposal(proposal: Proposal, context: Context, depth: int) -> Proposal:
    """Checks a proposal's shapes and clips its token ids and counts, so that any proposal is safe to verify."""
    shapes, expected = [jnp.shape(part) for part in proposal], [(*context.slots.shape, depth), context.slots.shape]
    if shapes != expected:
        raise OptionError(f"The drafter's tokens and counts must have shapes {expected}, not {shapes}.")
    tokens = jnp.clip(proposal.tokens, 0, context.target.vocab_size - 1).astype(jnp.int32)
    bounded = Proposal(tokens, jnp.clip(proposal.counts, 0, context.wanted(depth)).astype(jnp.int32))
    # All shards must verify the same tokens, so they take those of the first shard.
    return context.target.head.shards.first(bounded) if depth else bounded


def _accept(
    sequences: Sequences, context: Context, bucket: Bucket, choice: SamplerOutput, proposal: Proposal, active: jax.Array
) -> tuple[Sequences, StepOutput]:
    """Appends the target's tokens to each row, and decides which rows have finished.

    A row keeps its tokens up to and including the first that differs from its draft or is a stop token. It ends with an
    error before a position at which sampling failed.
    """
    rows, offsets = context.rows, jnp.arange(choice.tokens.shape[1])

    def count_leading(mask: jax.Array) -> jax.Array:
        return jnp.where(mask, mask.shape[1], offsets[: mask.shape[1]]).min(axis=1, initial=mask.shape[1])

    accepted = count_leading((choice.tokens[:, :-1] == proposal.tokens) & (offsets[:-1] < proposal.counts[:, None]))
    before_stop = count_leading(~jnp.take_along_axis(rows.is_stop, choice.tokens, axis=1))
    reached = jnp.where(active & ~rows.finished, jnp.minimum(accepted, before_stop) + 1, 0)
    counts = jnp.minimum(reached, count_leading(~choice.failed))
    ends = {"stop": counts > before_stop, "length": (counts == rows.room) & (counts > 0), "error": counts < reached}
    reasons = jnp.select(list(ends.values()), [FINISH_REASONS.index(reason) for reason in ends])

    logprobs = None
    if bucket.mode == SamplerMode.FULL:
        logprobs = _logprobs_if(jnp.any(rows.wants_logprobs & (counts > 0)), choice, bucket, context)
    output = StepOutput(choice.tokens, counts, proposal.counts, accepted, reasons, logprobs)
    return sequences.append(context.slots, choice.tokens, counts, rows.finished | (reasons > 0)), output


def _logprobs_if(wanted: jax.Array, choice: SamplerOutput, bucket: Bucket, context: Context) -> Logprobs:
    """Returns the logprobs of the chosen tokens, or zeros if no row wants them."""
    shape, top, head = choice.tokens.shape, bucket.top_logprobs, context.target.head

    def compute() -> Logprobs:
        assert choice.logits is not None
        assert choice.processed is not None
        if bucket.processed_logprobs:
            return Logprobs.of(choice.processed, choice.tokens, top, head, context.rows.temperature)
        return Logprobs.of(choice.logits, choice.tokens, top, head)

    zeros = Logprobs(jnp.zeros(shape), jnp.zeros((*shape, top), jnp.int32), jnp.zeros((*shape, top)))
    return lax.cond(wanted, compute, lambda: zeros)
