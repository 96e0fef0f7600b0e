"""Reads the config of a FastConformer audio tower, and maps its tensor names."""

from collections.abc import Collection

from jaxspec.audio.conformer import ConformerConfig, ConformerTower, ConformerTowerConfig
from jaxspec.audio.limits import RATE
from jaxspec.convert.audio.perception_fields import IGNORED, RENAMES, ConfigBlock, read_log_mel
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Compute

SUBSAMPLINGS = (2, 4, 8, 16)
# NeMo numbers the subsampling layers in one sequence that includes the ReLUs.
STRIDED, POINTWISE = (0, 2, 5, 8), (3, 6, 9)
NAMES = WeightMapping(
    {
        **RENAMES,
        r"\.input\.pre_encode\.": ".pre_encode.",
        **{rf"\.strided\.{ours}\.": f".conv.{theirs}." for ours, theirs in enumerate(STRIDED)},
        **{rf"\.pointwise\.{ours}\.": f".conv.{theirs}." for ours, theirs in enumerate(POINTWISE)},
        r"^(?!perception\.)": "perception.",
    },
    (*IGNORED, r".*\.num_batches_tracked"),
)


def plan(config: ConfigBlock, stored: Collection[str], hidden: int, compute: Compute) -> Plan:
    perception = config.block("perception")
    preprocessor, encoder_block, adapter_block = map(perception.block, ("preprocessor", "encoder", "modality_adapter"))
    preprocessor.require("normalize", "per_feature")
    log_mel = read_log_mel(preprocessor, stored)
    encoder_block.kind("ConformerEncoder")
    encoder_block.require("subsampling", "dw_striding", default="striding")
    encoder_block.require("subsampling_factor", *SUBSAMPLINGS, default=4)
    encoder = _read_conformer(encoder_block, log_mel.bins, encoder_block.integer("subsampling_factor", 4))
    adapter = None
    if adapter_block.kind("IdentityConnector", "ConformerEncoder") == "ConformerEncoder":
        if adapter_block.fields.get("subsampling", "striding"):
            adapter_block.require("subsampling_factor", 1, default=4)
        adapter = _read_conformer(adapter_block, encoder.width, 1)
    has_projection = "d_model" in adapter_block.fields and "output_dim" not in adapter_block.fields
    if not has_projection and (width := (adapter or encoder).width) != hidden:
        raise CheckpointError(
            f"The audio encoder is {width} wide and the decoder {hidden}, but config.json calls for no projection: "
            "perception.modality_adapter needs a d_model, and no output_dim."
        )
    chunk_samples = None
    if config.get("encoder_chunk_size_seconds") is not None:
        chunk_samples = round(RATE * config.real("encoder_chunk_size_seconds", lowest=1 / RATE))
    tower = ConformerTowerConfig(log_mel, encoder, adapter, has_projection, chunk_samples)
    return Plan(ConformerTower(tower, hidden, compute), NAMES)


def _read_conformer(block: ConfigBlock, inputs: int, subsampling: int) -> ConformerConfig:
    width, kernel = block.integer("d_model"), block.integer("conv_kernel_size", 31)
    if kernel % 2 == 0:
        raise block.unsupported("conv_kernel_size", "an odd size", kernel)
    block.require("feat_in", inputs)
    block.require("feat_out", -1, width)
    block.require("causal_downsampling", False)
    block.require("self_attention_model", "rel_pos")
    block.require("att_context_style", "regular")
    block.require("att_context_size", None, [-1, -1], [[-1, -1]])
    block.require("conv_norm_type", "batch_norm")
    block.require("conv_context_style", "regular")
    block.require("conv_context_size", None, [kernel // 2] * 2)
    if block.get("reduction"):
        block.require("reduction_factor", 1)
    channels = block.integer("subsampling_conv_channels", -1, lowest=-1)
    return ConformerConfig(
        inputs=inputs,
        subsampling=subsampling,
        subsampling_channels=channels if channels > 0 else width,
        width=width,
        inner=int(width * block.real("ff_expansion_factor", 4)),
        layers=block.integer("n_layers"),
        heads=block.heads(width, 4),
        kernel=kernel,
        bias=bool(block.get("use_bias", True)),
        scales_input=bool(block.fields.get("xscaling", True)),
    )
