"""The config and tensor names of a FastConformer audio tower."""

from collections.abc import Collection

from jaxspec.audio.conformer import ConformerConfig, ConformerTower, ConformerTowerConfig
from jaxspec.audio.limits import RATE
from jaxspec.convert.audio.perception_fields import IGNORED, RENAMES, Block, read_log_mel
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Compute

SUBSAMPLINGS = (2, 4, 8, 16)
# NeMo numbers the subsampling's layers in one sequence, ReLUs included.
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


def plan(config: Block, stored: Collection[str], hidden: int, compute: Compute) -> Plan:
    perception = config.block("perception")
    preprocessor, encoding, adapting = map(perception.block, ("preprocessor", "encoder", "modality_adapter"))
    preprocessor.require("normalize", "per_feature")
    log_mel = read_log_mel(preprocessor, stored)
    encoding.kind("ConformerEncoder")
    encoding.require("subsampling", "dw_striding", default="striding")
    encoding.require("subsampling_factor", *SUBSAMPLINGS, default=4)
    encoder, adapter = _read_conformer(encoding, log_mel.bins, encoding.integer("subsampling_factor", 4)), None
    if adapting.kind("IdentityConnector", "ConformerEncoder") == "ConformerEncoder":
        if adapting.fields.get("subsampling", "striding"):
            adapting.require("subsampling_factor", 1, default=4)
        adapter = _read_conformer(adapting, encoder.width, 1)
    projects = "d_model" in adapting.fields and "output_dim" not in adapting.fields
    if not projects and (width := (adapter or encoder).width) != hidden:
        raise CheckpointError(
            f"The audio encoder is {width} wide and the decoder {hidden}, but config.json calls for no projection: "
            "perception.modality_adapter needs a d_model, and no output_dim."
        )
    chunk_samples = None
    if config.get("encoder_chunk_size_seconds") is not None:
        chunk_samples = round(RATE * config.real("encoder_chunk_size_seconds", lowest=1 / RATE))
    tower = ConformerTowerConfig(log_mel, encoder, adapter, projects, chunk_samples)
    return Plan(ConformerTower(tower, hidden, compute), NAMES)


def _read_conformer(block: Block, inputs: int, subsampling: int) -> ConformerConfig:
    width, kernel = block.integer("d_model"), block.integer("conv_kernel_size", 31)
    if kernel % 2 == 0:
        raise block.refusal("conv_kernel_size", "an odd size", kernel)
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
