"""The tensor names of Llama, which Qwen2 and Qwen3 share."""

from jaxspec.convert.names import NameTable

NAMES = NameTable(
    sources={
        r"(.+)\.qkv_proj\.(\w+)": (r"model.\1.q_proj.\2", r"model.\1.k_proj.\2", r"model.\1.v_proj.\2"),
        r"(.+)\.gate_up_proj\.(\w+)": (r"model.\1.gate_proj.\2", r"model.\1.up_proj.\2"),
        r"lm_head\.weight": ("lm_head.weight",),
        r"(.+)": (r"model.\1",),
    },
    embedding="model.embed_tokens.weight",
    head="lm_head.weight",
    derived=r".*\.rotary_emb\.inv_freq",
)
