"""A folder gives the tokenizer, the templates and the generation defaults that it gives transformers."""

import base64
import json

import huggingface_hub.utils
import peft
import pytest
import transformers

import jaxspec
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files import upstream
from jaxspec.convert.files.source import Source
from tests.support import tiny


@pytest.fixture
def folder(target, tmp_path):
    return tiny.clone(target, tmp_path)


def opened(folder):
    return open_model(Source(folder, None, "model"))


def before_and_after_conversion(folder, **options):
    out = jaxspec.convert_checkpoint(folder, folder.parent / "out", **options).out
    return [opened(out)] if options else [opened(folder), opened(out)]


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_if_the_tokenizer_has_none(folder, name):
    (folder / name).write_text(json.dumps({"chat_template": "the processor's"}))
    assert opened(folder).tokenizer.chat_template == transformers.AutoTokenizer.from_pretrained(folder).chat_template
    (folder / "chat_template.jinja").unlink()
    assert [one.tokenizer.chat_template for one in before_and_after_conversion(folder)] == ["the processor's"] * 2


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_kept(folder, as_files):
    tokenizer, templates = tiny.tokenizer(), {"default": "plain", "tool_use": "with tools"}
    tokenizer.chat_template = templates
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder, save_jinja_files=as_files)
    assert [one.tokenizer.chat_template for one in before_and_after_conversion(folder)] == [templates] * 2


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("chat_template.json", {"chat_template": "the adapter's"}, "the adapter's"),
        ("tokenizer_config.json", {}, "base"),
    ],
)
def test_an_adapter_has_its_own_template_or_else_its_bases(folder, tmp_path, name, fields, expected):
    (folder / "chat_template.jinja").unlink()
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="base")
    peft.get_peft_model(tiny.model(), peft.LoraConfig()).save_pretrained(adapter := tmp_path / "adapter")
    (adapter / name).write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **fields}))
    assert before_and_after_conversion(adapter, base=folder)[0].tokenizer.chat_template == expected


def save_versioned(folder):
    (folder / "tokenizer.4.0.0.json").write_text(tiny.tokenizer(reverse=True).backend_tokenizer.to_str())
    tiny.edit_json(folder / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.0.json"])


def save_tekken(folder):
    (folder / "tokenizer.json").unlink()
    vocab = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    special = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>"])]
    fields = {"config": {"pattern": r"\S+|\s+"}, "vocab": vocab, "special_tokens": special}
    (folder / "tekken.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("save", [save_versioned, save_tekken])
def test_other_vocabulary_files_are_read(folder, save):
    save(folder)
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("hi there")
    assert expected != tiny.tokenizer().encode("hi there")
    assert [one.tokenizer.encode("hi there") for one in before_and_after_conversion(folder)] == [expected] * 2


def test_the_tokenizers_eos_stops_beside_those_of_the_generation_config(folder):
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    for one in before_and_after_conversion(folder):
        assert set(one.generation_defaults.eos_token_ids) == {7, 8, tiny.EOS}


def test_without_a_generation_config_the_defaults_are_in_config_json(folder):
    (folder / "generation_config.json").unlink()
    tiny.edit_json(folder / "config.json", do_sample=True, temperature=0.6, repetition_penalty=1.2)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config
    assert (expected.do_sample, expected.temperature, expected.repetition_penalty) == (True, 0.6, 1.2)
    for one in before_and_after_conversion(folder):
        params = one.generation_defaults.apply(jaxspec.SamplingParams())
        assert (params.temperature, params.repetition_penalty) == (0.6, 1.2)


@pytest.mark.parametrize(("value", "samples"), [("false", False), ("False", False), (0, False), ("true", True)])
def test_do_sample_is_read_as_it_is_meant(folder, value, samples):
    tiny.edit_json(folder / "generation_config.json", do_sample=value)
    assert opened(folder).generation_defaults.samples is samples


def test_an_unclear_do_sample_is_refused(folder):
    tiny.edit_json(folder / "generation_config.json", do_sample="no")
    with pytest.raises(jaxspec.JaxspecError, match=r"generation_config\.json .* do_sample must be True or False"):
        opened(folder).generation_defaults  # noqa: B018


def test_settings_that_only_transformers_allows_keep_their_meaning(folder):
    tiny.edit_json(folder / "generation_config.json", do_sample=True, top_p=0, min_new_tokens=9, max_new_tokens=4)
    params = opened(folder).generation_defaults.params
    assert (params.top_p < 1 / tiny.VOCAB, params.min_tokens, params.max_tokens) == (True, 4, 4)


def test_quietly_leaves_the_hubs_progress_bars_as_they_were(capsys):
    settings = transformers.logging
    settings.enable_progress_bar()
    huggingface_hub.utils.disable_progress_bars()
    try:
        with upstream.quietly():
            list(settings.tqdm(range(3)))
        assert (huggingface_hub.utils.are_progress_bars_disabled(), capsys.readouterr().err) == (True, "")
        list(settings.tqdm(range(3)))
        assert capsys.readouterr().err
    finally:
        huggingface_hub.utils.enable_progress_bars()
