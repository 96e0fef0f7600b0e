"""Reconciles the several places in which a config may state its RoPE settings.

transformers 4 wrote `rope_theta` and `rope_scaling`, and version 5 writes `rope_parameters`. A config that was edited
by hand often has both, and transformers then drops one without a word.
"""

from typing import Any

from jaxspec.errors import CheckpointError

BLOCKS = "rope_parameters", "rope_scaling"
UNSCALED = "rope_theta", "partial_rotary_factor"  # These settings hold whatever the scaling is.
ORIGINAL_CONTEXT = "original_max_position_embeddings"


def reconcile(fields: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the config with its RoPE settings in `rope_parameters`, and a note on each one that is overruled."""
    if isinstance(text := fields.get("text_config"), dict):
        outside = [name for name in (*BLOCKS, *UNSCALED) if fields.get(name) not in (None, text.get(name))]
        text, notes = reconcile(text)
        notes += [f"sets {name} outside text_config, where it has no effect. Move it inside." for name in outside]
        return {name: fields[name] for name in fields if name not in outside} | {"text_config": text}, notes

    parameters, scaling = (_block(fields, name) for name in BLOCKS)
    fields = {name: value for name, value in fields.items() if name != "rope_scaling"}
    if by_layer_type := [block for block in parameters.values() if isinstance(block, dict)]:
        if scaling and scaling != parameters:
            raise CheckpointError("rope_scaling names no layer type. Move it into their blocks in rope_parameters.")
        unused = [name for name in UNSCALED if fields.get(name) not in (None, *(b.get(name) for b in by_layer_type))]
        return fields, [f"sets {name}, but each layer type's own in rope_parameters is used." for name in unused]
    if not (scaling or parameters):
        return fields, []

    # In each list, the first place that has a setting decides it. The order is that of transformers.
    flat, old, new = ("", fields), ("rope_scaling.", scaling), ("rope_parameters.", parameters)
    places = {name: [old, flat, new] if scaling else [new, flat] for name in UNSCALED}
    places |= {name: [old, new] for name in scaling if name not in UNSCALED} | {ORIGINAL_CONTEXT: [flat, old, new]}
    rope, notes = dict(scaling or parameters), []
    for name, candidates in places.items():
        stated = [(prefix + name, block[name]) for prefix, block in candidates if block.get(name) is not None]
        if stated and (name != ORIGINAL_CONTEXT or rope.get("rope_type") in ("llama3", "yarn", "longrope")):
            (winner, rope[name]), *others = stated
            # Adding a scaling to the default RoPE overrules nothing.
            losers = [(label, value) for label, value in others if value not in (rope[name], "default")]
            notes += [f"sets {label} to {value!r}, but {winner} = {rope[name]!r} is used." for label, value in losers]
    if rope.get("type") not in (None, rope.get("rope_type")):
        notes.append(f"sets the RoPE type to {rope['type']!r}, but rope_type = {rope['rope_type']!r} is used.")
    return fields | {"rope_parameters": rope}, notes


def by_layer_type(fields: dict[str, Any], sliding_base: float | None) -> dict[str, Any]:
    """Gives a reconciled config's RoPE scaling to its full-attention layers alone, unless it names layer types already.

    The sliding-window layers get `sliding_base`, or if that is None, the base of the others.
    """
    full = {"rope_type": "default"} | {name: fields[name] for name in UNSCALED if fields.get(name) is not None}
    full |= fields.get("rope_parameters") or {}
    if any(isinstance(block, dict) for block in full.values()):
        return fields
    sliding = {"rope_type": "default"} | (
        {"rope_theta": base} if (base := sliding_base or full.get("rope_theta")) else {}
    )
    return fields | {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _block(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns a block of RoPE settings, with its type under the newer name `rope_type`."""
    if not isinstance(block := fields.get(name) or {}, dict):
        raise CheckpointError(f"{name} must be a block of settings, not {block!r}.")
    return {"rope_type": block["type"]} | block if "type" in block else block
