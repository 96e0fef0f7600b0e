"""The backend for lm-evaluation-harness gives each document the values of the harness's transformers backend."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

import jaxspec
from jaxspec.lm_eval import JaxspecLM
from tests.support import lm_eval_tasks, tiny
from tests.support.fake_runner import fake_runners


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("huggingface_hub.constants.HF_HUB_OFFLINE", "datasets.config.HF_HUB_OFFLINE"):
        monkeypatch.setattr(name, True)  # These modules read the variable when they are imported.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, which takes seconds.


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return lm_eval_tasks.write(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    """The harness needs an EOS token."""
    folder = tiny.clone(target, tmp_path_factory.mktemp("model"))
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    return folder


def generate(backend, prompt, **options):
    return backend.generate_until([Instance("generate_until", {}, (prompt, options), 0)])[0]


@pytest.mark.parametrize("chat", [False, True], ids=["text", "chat"])
def test_each_value_is_that_of_the_transformers_backend_despite_default_penalties(model, tasks, tmp_path, chat):
    folder = tiny.clone(model, tmp_path)
    defaults = {"do_sample": True, "temperature": 2.0, "repetition_penalty": 3.0, "min_new_tokens": 20}
    tiny.edit_json(folder / "generation_config.json", **defaults)
    _, expected = lm_eval_tasks.evaluate(HFLM(str(model), device="cpu"), tasks, apply_chat_template=chat)
    arguments = {"pretrained": str(folder), "draft": "none", **tiny.USUAL}
    _, ours = lm_eval_tasks.evaluate("jaxspec", tasks, model_args=arguments, apply_chat_template=chat)
    np.testing.assert_allclose(ours["choice"], expected["choice"], atol=2e-4)
    np.testing.assert_allclose(ours["perplexity"], expected["perplexity"], rtol=1e-6, atol=2e-4)
    assert ours["generation"] == expected["generation"]
    assert all(ours["generation"])


def test_an_instance_stops_at_a_string_or_a_special_token_and_drops_the_thought(tmp_path):
    tokenizer = tiny.tokenizer()
    folder = tiny.save(tiny.chain(tokenizer.encode("abc.d<s>ef</s>")), tmp_path)
    engine = jaxspec.Engine(folder, None, **tiny.USUAL)
    texts = [generate(JaxspecLM(engine), "a", until=until, max_gen_toks=20) for until in ([], ["."], "<s>")]
    assert texts == ["bc.def", "bc", "bc.d"]
    assert generate(JaxspecLM(engine, think_end_token="c."), "a", max_gen_toks=20) == "def"


def test_a_task_sets_the_sampling_options_and_the_harness_sets_the_seed(fake):
    backend, requests = JaxspecLM(fake()), []
    for seed in (1, 1, 2):
        random.seed(seed)
        generate(backend, "a", do_sample=True, top_p=0.5, max_gen_toks=1)
        requests.append(backend.engine.core.runner.batches[-1].rows[0].request)
    assert requests[0].seed == requests[1].seed != requests[2].seed
    assert (requests[0].params.temperature, requests[0].params.top_p, requests[0].params.top_k) == (1, 0.5, 0)


def test_the_harnesss_options_reach_the_engine_and_the_template(model):
    template = {"chat_template": "{{ mark }}{{ messages[0].content }}", "mark": "!"}
    with fake_runners():
        backend = get_model("jaxspec")(model, batch_size="3", max_length=64, device="cuda:0", draft="none")
        automatic = JaxspecLM(model, batch_size="auto:2", max_batch_size=5, chat_template_args=template, draft="none")
    assert (backend.engine.max_batch, backend.engine.max_context, automatic.engine.max_batch) == (3, 64, 5)
    assert automatic.apply_chat_template([{"role": "user", "content": "a"}]) == "!a"
    assert get_model("hf") is HFLM


@pytest.mark.parametrize(
    ("options", "task", "message"),
    [
        ({"device": "mps"}, {}, "JAX_PLATFORMS"),
        ({"batch_size": "many"}, {}, "batch_size must be"),
        ({"batch_size": 2, "max_batch": 3}, {}, "Make them agree"),
        ({"max_length": 64}, {}, "built already, so pass max_context"),
        ({}, {"max_gen_toks": 128}, r"must be less than max_length \(128\)"),
        ({}, {"num_beams": 4}, "beam search"),
        ({}, {"typical_p": 0.5}, "Unknown option 'typical_p'"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(fake, options, task, message):
    with pytest.raises(jaxspec.JaxspecError, match=message):
        generate(JaxspecLM(fake(), **options), "a", **task)


@pytest.mark.exhaustive
def test_the_command_line_runs_a_task(model, tasks, tmp_path):
    options = ["--model", "jaxspec", "--model_args", f"pretrained={model},draft=none", "--batch_size", "auto"]
    options += ["--tasks", tasks / "perplexity.yaml", "--output_path", tmp_path]
    subprocess.run([sys.executable, "-m", "jaxspec.lm_eval", "run", *options], check=True)
    (file,) = tmp_path.rglob("results_*.json")
    expected, _ = lm_eval_tasks.evaluate(HFLM(str(model), device="cpu"), tasks)
    value, name = json.loads(file.read_text())["results"]["perplexity"], "byte_perplexity,none"
    assert value[name] == pytest.approx(expected["perplexity"][name], rel=1e-5)


@pytest.mark.exhaustive
def test_jaxspec_imports_without_the_harness_and_the_backend_names_its_extra():
    code = "import sys; sys.modules['lm_eval'] = None; import jaxspec; print('imported'); import jaxspec.lm_eval"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert "pip install 'jaxspec[lm-eval]'" in result.stderr
