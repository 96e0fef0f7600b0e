"""Tests NeMo SpeechLM exports end to end: audio in prompts, the three kinds of export, and invalid input.

`tests/oracles/speech.py` describes the kinds A, B and C.
"""

import functools
import json

import numpy as np
import pytest
import soundfile
import torch

import jaxspec
from jaxspec import cli
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.layers.weights import SHAPES_ONLY
from tests.conftest import cases
from tests.oracles import perception, speech
from tests.support import tiny

SHORT, LONG = perception.speech(0.9), perception.speech(5.3, seed=1)
EXPORTS = {
    "A": {"kind": "A"},
    "A, per expert, unrolled, bfloat16": {
        "kind": "A",
        "packed": False,
        "steps": 2,
        "repeated": False,
        "dtype": "bfloat16",
    },
    "B": {"kind": "B", "steps": 2},
    "B, conformer adapter, no head": {"kind": "B", "steps": 0, "tower": {"adapter": "conformer"}},
    "C, qwen3": {"kind": "C"},
    "C, llama": {"kind": "C", "family": "llama", "peft": False},
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return functools.cache(lambda name: speech.save_export(tmp_path_factory.mktemp("export") / "x", **EXPORTS[name]))


@pytest.fixture(scope="module")
def speech_engine(export):
    return functools.cache(lambda name: jaxspec.Engine(export(name), max_batch=2, **tiny.USUAL))


@pytest.fixture
def copied(export, tmp_path):
    return lambda name: tiny.clone(export(name), tmp_path)


def assert_matches_oracle(folder, prompt, clips, out):
    logits = torch.from_numpy(speech.logits(folder, prompt + out.token_ids, clips)).double()
    expected = logits.log_softmax(-1).numpy()[-len(out.token_ids) - 1 : -1]
    assert out.token_ids == expected.argmax(-1).tolist()
    np.testing.assert_allclose(out.logprobs, expected.max(-1), atol=1e-3)


@pytest.mark.parametrize("name", cases(EXPORTS, ["A"]))
def test_a_batch_of_text_and_audio_prompts_matches_the_reference(export, speech_engine, name):
    """The first prompt starts and ends with a clip. The long clip spans several prefill chunks and encoder windows."""
    engine, placeholder = speech_engine(name), speech.placeholder(export(name))
    assert engine.audio_token_id == placeholder
    prompts, audio = (
        [[placeholder, 5, 6, placeholder], tiny.prompt(9), [7, placeholder, 8]],
        [[SHORT, LONG], [], [SHORT]],
    )
    outs = engine.generate(prompts, audio=audio, max_tokens=12, logprobs=0)
    for prompt, clips, out in zip(prompts, audio, outs, strict=True):
        assert_matches_oracle(export(name), prompt, clips, out)
    assert engine.generate(prompts[2], audio=LONG, max_tokens=12, logprobs=0).logprobs != outs[2].logprobs


@pytest.mark.parametrize("seconds", [0.3, 0.9, 5.3])
def test_greedy_output_matches_transformers_generate(export, speech_engine, seconds):
    engine, clip = speech_engine("A"), perception.speech(seconds, seed=2)
    prompt = engine.tokenizer.encode("Say: <|audio|>\n")
    expected = speech.transformers_greedy(export("A"), prompt, [clip], 12)
    out = engine.generate("Say: <|audio|>\n", audio=[clip], max_tokens=12, logprobs=0)
    assert out.token_ids == expected


def test_an_export_saved_by_transformers_matches_the_reference(tmp_path, export):
    prompt, folder = [7, tiny.VOCAB, 8], speech.save_as_transformers(tmp_path, export("A"))
    out = jaxspec.generate(folder, prompt, audio=[LONG], draft=None, chunk_tokens=16, max_tokens=6, logprobs=0)
    assert_matches_oracle(export("A"), prompt, [LONG], out)


@pytest.mark.exhaustive
def test_a_draft_model_does_not_change_the_output_of_an_older_export(export, speech_engine, draft):
    prompt, options = [7, speech.placeholder(export("C, qwen3")), 8], {"audio": LONG, "seed": 1, "max_tokens": 40}
    out = jaxspec.generate(export("C, qwen3"), prompt, draft=draft, **tiny.USUAL, **options)
    tiny.assert_same(out, speech_engine("C, qwen3").generate(prompt, **options))
    assert out.stats.accepted[0] > 0


def test_every_way_to_pass_a_clip_gives_the_same_output(tmp_path, export, speech_engine, capsys):
    engine, options, path = speech_engine("A"), {"max_tokens": 5, "logprobs": 0}, tmp_path / "my talk.wav"
    soundfile.write(path, SHORT, 16000, "FLOAT")
    expected = engine.generate("<s>user: Transcribe. <|audio|>\nassistant:", audio=[SHORT], **options)
    for part in ({"audio": str(path)}, {"path": path}, {"audio": (SHORT, 16000)}):
        chat = [{"role": "user", "content": [{"type": "text", "text": "Transcribe."}, {"type": "audio", **part}]}]
        tiny.assert_same(engine.generate(chat, **options), expected)
    clip_first = [{"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": "Transcribe."}]}]
    tiny.assert_same(engine.generate(clip_first, audio=path, **options), expected)
    chat = [{"role": "user", "content": "Transcribe. <|audio|>"}]
    tiny.assert_same(list(engine.stream(chat, audio=path, **options))[-1].completion, expected)
    for sample in engine.generate(chat, audio=path, n=2, temperature=0, **options):
        tiny.assert_same(sample, expected)
    flags = ["--audio", str(path), "--max-tokens", "5", "--logprobs", "0", "--chunk-tokens", "16", "--max-batch", "2"]
    assert cli.main(["generate", str(export("A")), "Transcribe.", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected.token_ids


def test_an_audio_aware_template_inserts_the_placeholders_with_thinking_off(speech_engine, monkeypatch):
    engine, options = speech_engine("A"), {"max_tokens": 3, "logprobs": 0}
    template = (
        "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %}"
        "{% for part in messages[0].content if part.type == 'audio' %}[<|audio|>]{% endfor %}"
        "{% if enable_thinking is false %}!{% endif %}"
    )
    monkeypatch.setattr(engine.tokenizer, "chat_template", template)
    chat = [{"role": "user", "content": [{"type": "audio", "audio": SHORT}, {"type": "text", "text": "Go"}]}]
    tiny.assert_same(engine.generate(chat, **options), engine.generate("Go[<|audio|>]!", audio=SHORT, **options))


def test_audio_positions_have_no_prompt_logprobs(export, speech_engine):
    prompt = [7, 8, tiny.VOCAB, 9]
    entries = (
        speech_engine("A").generate(prompt, audio=LONG, max_tokens=1, logprobs=0, prompt_logprobs=0).prompt_logprobs
    )
    expected = torch.from_numpy(speech.logits(export("A"), prompt, [LONG])).log_softmax(-1)
    assert [entry and list(entry) for entry in entries] == [None, [8], *[None] * (len(expected) - 3), [9]]
    np.testing.assert_allclose([entries[1][8], entries[-1][9]], [expected[0, 8], expected[-2, 9]], atol=1e-3)


@pytest.mark.parametrize("logprobs", [None, 0])
def test_padding_rows_past_the_vocabulary_are_never_sampled(copied, speech_engine, logprobs):
    def pad(tensors):
        for name in ("llm.model.embed_tokens.weight", "llm.lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], 100 * torch.eye(5, 48), -100 * torch.eye(5, 48)])

    folder, options = copied("A"), {"audio": SHORT, "max_tokens": 30, "seed": 0, "logprobs": logprobs}
    tiny.edit_tensors(folder, pad)
    out = jaxspec.generate(folder, [7, tiny.VOCAB], max_batch=2, **tiny.USUAL, **options)
    expected = speech_engine("A").generate([7, tiny.VOCAB], **options)
    tiny.assert_same(out, expected)
    assert out.stats.accepted == expected.stats.accepted != [0] * 4


AUDIO_PART = {"type": "audio", "audio": SHORT}


@pytest.mark.parametrize(
    ("prompt", "audio", "message"),
    [
        ("<|audio|> and <|audio|>", [SHORT], "2 audio placeholders .* 1 clips"),
        ("no placeholder", SHORT, r"0 audio placeholders \(<\|audio\|>, id 270\), but 1 clips"),
        ([1, 270], None, "1 audio placeholders .* 0 clips"),
        ([1, 271], None, "token 1 is 271"),
        (["<|audio|>", "b"], [SHORT], "an entry for each of the 2 prompts"),
        (["a", "<|audio|><|audio|>"], [None, [SHORT, SHORT * np.nan]], "Prompt 1: Clip 1: .*NaN"),
        ("<|audio|>", "absent.wav", "absent.wav"),
        ("<|audio|>", np.zeros(16000 * 90, np.float32), "1125 tokens.* max_context"),
        ([{"role": "user", "content": [AUDIO_PART]}], SHORT, "not in both"),
        (
            [{"role": "user", "content": [AUDIO_PART, {"type": "text", "text": "<|audio|>"}]}],
            None,
            "2 audio placeholders",
        ),
        ([{"role": "user", "content": [{"type": "audio", "url": "talk.wav"}]}], None, '"audio": clip'),
        ([{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}], None, "message 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_refused_before_compiling(speech_engine, compilations, prompt, audio, message):
    engine = speech_engine("A")
    compilations.clear()
    with pytest.raises(jaxspec.JaxspecError, match=message):
        engine.generate(prompt, audio=audio)
    assert not compilations


def test_a_text_model_refuses_audio(engine):
    for prompt, audio in [("hi", SHORT), ([{"role": "user", "content": [AUDIO_PART]}], None)]:
        with pytest.raises(jaxspec.JaxspecError, match="takes only text"):
            engine().generate(prompt, audio=audio)


BLOCK = {"enabled": True, "num_nextn_predict_layers": 2, "use_repeated_layer": True}
UNROLLED = "A, per expert, unrolled, bfloat16"


@pytest.mark.parametrize(
    ("name", "fields", "steps"),
    [
        ("A", {"mtp": BLOCK, "compute_mtp": False}, 1),
        ("A", {"mtp": BLOCK | {"enabled": False}, "compute_mtp": True}, 0),
        ("A", {"mtp": {}}, 1),
        ("A", {"mtp": ..., "compute_mtp": True}, 1),
        ("A", {"mtp": ...}, 0),
        (UNROLLED, {}, 2),
        ("B, conformer adapter, no head", {}, 0),
        ("C, llama", {}, 0),
    ],
)
def test_the_mtp_block_overrides_compute_mtp(copied, name, fields, steps):
    folder = copied(name)
    tiny.edit_json(folder / "config.json", **fields)
    plan = open_model(Source(folder, None, "model")).plan_head(SHAPES_ONLY)
    assert (len(plan.module.steps) if plan else 0) == steps


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("A", {"mtp": BLOCK | {"use_repeated_layer": False}}, "contradictory.* 2 stored steps, but there are 1"),
        (UNROLLED, {"mtp": BLOCK}, "contradictory.* 1 stored steps, but there are 2"),
        ("A", {"mtp": BLOCK | {"num_nextn_predict_layers": 0}}, "contradictory.*num_nextn_predict_layers = 0"),
        ("A", {"mtp": BLOCK | {"hybrid_override_pattern": "E*"}}, r"contradictory.*'E\*'.*'\*E'"),
        ("A", {"mtp": BLOCK | {"enabled": "no"}}, "true or false"),
        ("B", {"mtp": BLOCK | {"hybrid_override_pattern": "ME"}}, "only attention"),
        ("B, conformer adapter, no head", {"mtp": BLOCK}, "contradictory.* no llm.mtp"),
        ("C, llama", {"mtp": BLOCK}, "contradictory.*nemotron_h"),
        ("C, llama", {"lora": {"dim": 8, "alpha": 12}}, "^In .* rank of 8"),
        ("C, llama", {"lora": {"dim": 4}}, "dim and alpha"),
        ("C, llama", {"lora": {"dim": 4, "alpha": 12, "use_dora": True}}, "use_dora"),
        ("C, llama", {"lora": ...}, "holds .*lora_A"),
        ("C, llama", {"pretrained_llm": ...}, "no llm_config .* no pretrained_llm"),
        ("C, llama", {"tokenizer_path": "/absent/words"}, "no tokenizer files.*tokenizer_path .*/absent/words"),
        ("C, llama", {"pretrained_llm": "/absent/llm"}, "pretrained_llm .*/absent/llm does not exist"),
    ],
)
def test_an_unusable_config_is_refused(copied, assert_refused, name, fields, message):
    folder = copied(name)
    tiny.edit_json(folder / "config.json", **fields)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("A", "llm.mtp.layers.1.mixer.experts.down_projs"),
        ("A", "llm.mtp.layers.0.eh_proj.weight"),
        ("A", "llm.model.layers.0.mixer._fp32_params.D"),
        ("A", "perception.proj.bias"),
        ("C, qwen3", "llm.base_model.model.model.layers.1.self_attn.v_proj.lora_B.default.weight"),
    ],
)
def test_a_missing_tensor_is_named_as_it_is_stored(copied, assert_refused, name, tensor):
    folder = copied(name)
    tiny.edit_tensors(folder, lambda tensors: tensors.pop(tensor))
    assert_refused(folder, f"lacks {tensor}")


def test_missing_weights_are_not_blamed_on_the_head(copied, assert_refused):
    folder = copied("A")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, r"^\S+ has no model.safetensors")


def test_a_speech_model_is_refused_as_the_draft(export, target, assert_refused):
    assert_refused(target, "is a speech model", draft=export("C, llama"))


def test_the_command_line_names_a_bad_file_before_it_loads_the_model(capsys):
    assert cli.main(["generate", "/absent/model", "", "--audio", "/absent/talk.wav"]) == 2
    assert "talk.wav" in capsys.readouterr().err


def test_without_a_tokenizer_the_placeholder_id_is_the_vocab_size(copied):
    folder = copied("B")
    (folder / "tokenizer.json").unlink()
    tiny.edit_json(folder / "config.json", pretrained_llm=...)
    engine = jaxspec.Engine(folder)
    assert (engine.tokenizer, engine.audio_token_id) == (None, tiny.VOCAB)


def test_fields_that_nemo_leaves_empty_or_stale_are_ignored(copied):
    folder = copied("B")
    fields, decoder = tiny.read_json(folder / "config.json"), folder / "llm_backbone" / "config.json"
    stale = {"perception": fields["perception"] | {"output_dim": 4096}, "mtp": BLOCK | {"hybrid_override_pattern": ""}}
    tiny.edit_json(folder / "config.json", pe_encoder_config={}, pe_encoder_path="", lora=None, **stale)
    tiny.edit_json(decoder, mtp_hybrid_override_pattern=None, architectures=["NemotronHybridForCausalLM"])
    assert jaxspec.Engine(folder, "mtp").depth == "auto"


def test_a_diarizer_that_falls_back_to_normalised_features_is_refused(copied, assert_refused):
    folder = copied("A")
    changes = {"diar_normalize_type": None, "diarization_model_cfg": {"preprocessor": {"normalize": "per_feature"}}}
    tower = perception.merged(tiny.read_json(folder / "config.json")["pe_encoder_config"], changes)
    tiny.edit_json(folder / "config.json", pe_encoder_config=tower)
    assert_refused(folder, "diarization_model_cfg.preprocessor.normalize")


def test_an_unknown_tensor_is_named_in_the_error(copied, assert_refused):
    folder = copied("A")
    tiny.edit_tensors(folder, lambda tensors: tensors.update({"speaker_head.weight": torch.ones(2)}))
    assert_refused(folder, "holds speaker_head.weight")
