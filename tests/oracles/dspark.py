"""DSpark drafts in DeepSpec's layout. The heads are written from their maths, on top of the DFlash oracle."""

import torch

from tests.oracles import dflash
from tests.oracles.checkpoints import changed, random_tensors, read_tensors, write
from tests.oracles.targets import read_config, reference


def save_dspark(folder, target_folder, block_size=7, **changes):
    """Saves a random DSpark draft. Its embedding and LM head differ from the target's, so using those would show."""
    dflash.save_dflash(folder, target_folder, block_size)
    fields, target = read_config(folder), reference(target_folder).config
    fields |= fields.pop("dflash_config") | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
    fields |= {"markov_rank": 32, "markov_head_type": "vanilla"}
    fields |= {"enable_confidence_head": True, "confidence_head_with_markov": True, "auto_map": ...}
    fields = changed(fields, changes)
    size, hidden, rank = target.vocab_size, target.hidden_size, fields["markov_rank"]
    shapes = {"embed_tokens.weight": (size, hidden), "lm_head.weight": (size, hidden)}
    projections = {}
    if rank:
        shapes |= {f"markov_head.markov_w{index}.weight": (size, rank) for index in (1, 2)}
        if fields["markov_head_type"] == "gated":
            projections["markov_head.gate_proj"] = rank, hidden + rank
        if fields["markov_head_type"] == "rnn":
            projections["markov_head.joint_proj"] = 3 * rank, 2 * rank + hidden
    if fields["enable_confidence_head"]:
        projections["confidence_head.proj"] = 1, hidden + rank * fields["confidence_head_with_markov"]
    for name, shape in projections.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = read_tensors(folder) | random_tensors(shapes, seed=2)
    if rank:
        tensors["markov_head.markov_w1.weight"] *= rank**0.5
    if fields["enable_confidence_head"]:
        tensors["confidence_head.proj.bias"] += 1  # The product of the confidences then falls over several drafts.
    return write(folder, fields, tensors, with_tokenizer=False)


@torch.no_grad()
def dspark_outputs(folder, target_folder, tokens, drafts):
    """Returns the logits [vocab] of the draft that follows `drafts`, and its confidence if there is a head for that."""
    fields, weights = read_config(folder), read_tensors(folder)

    def project(name, *inputs):
        return weights[f"{name}.weight"] @ torch.cat(inputs) + weights[f"{name}.bias"]

    rows, previous = dflash.block_states(folder, target_folder, tokens), [tokens[-1], *drafts]
    if not fields.get("sample_from_anchor", True):
        previous.insert(0, tokens[-1])  # Row 0 drafts nothing, but the RNN passes over it.
    row = rows[len(previous) - 1]
    logits, features = weights["lm_head.weight"] @ row, [row]
    if rank := fields["markov_rank"]:
        table = weights["markov_head.markov_w1.weight"]
        vector, state = table[previous[-1]], torch.zeros(rank)
        if fields.get("confidence_head_with_markov"):
            features.append(vector)
        if fields["markov_head_type"] == "gated":
            vector = vector * project("markov_head.gate_proj", row, vector).sigmoid()
        if fields["markov_head_type"] == "rnn":
            for token, earlier_row in zip(previous, rows, strict=False):
                a, c, o = project("markov_head.joint_proj", state, table[token], earlier_row).view(3, rank)
                vector, state = o.tanh(), torch.lerp(c.tanh(), state, a.sigmoid())
        logits += weights["markov_head.markov_w2.weight"] @ vector
    has_confidence = fields["enable_confidence_head"]
    return logits.numpy(), project("confidence_head.proj", *features).sigmoid().item() if has_confidence else None
