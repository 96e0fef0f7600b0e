"""Tests `jaxspec bench`. Real times depend on the machine, so speeds are checked only with a fake model runner."""

import json

import pytest

import jaxspec
from jaxspec import JaxspecError, cli
from jaxspec.bench import bandwidth, questions
from jaxspec.inputs import data_files
from tests.support import tiny
from tests.support.fake_runner import FakeRunner, fake_runners


@pytest.fixture(autouse=True)
def _small_probe(monkeypatch):
    monkeypatch.setattr(bandwidth, "PROBE_BYTES", 2**22)


def test_the_command_reports_what_the_engine_does(target, draft, engine, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfOne\r\n\r\nTwo\r\nThree")
    flags = [
        "--prompts",
        tmp_path / "prompts.txt",
        "--limit",
        2,
        "--max-tokens",
        30,
        "--depth",
        4,
        "--chunk-tokens",
        16,
    ]
    assert cli.main([*map(str, ["bench", target, "--draft", draft, *flags, "--json"])]) == 0
    result = json.loads(capsys.readouterr().out)
    chats = [[{"role": "user", "content": text}] for text in ("One", "Two")]
    first, second = (engine("model").generate(chat, max_tokens=30).stats for chat in chats)
    speculative, plain = result["speculative"], result["plain"]
    assert (result["prompts"], result["equal_outputs"], plain["tokens_per_step"], plain["acceptance"]) == (2, 2, 1, [])
    assert speculative["tokens_per_step"] == 58 / len(first.tokens_by_step + second.tokens_by_step)
    assert speculative["acceptance"][0] == (first.accepted[0] + second.accepted[0]) / (
        first.drafted[0] + second.drafted[0]
    )


def test_the_reported_speeds_follow_from_known_step_times(target, monkeypatch):
    """A plain step takes 10 ms. A step of depth 4 takes 14 ms and gives 3 tokens. A prompt chunk takes 50 ms."""
    monkeypatch.setattr(FakeRunner, "accepts", 2)
    monkeypatch.setattr(bandwidth.BandwidthProbe, "bytes_per_second", lambda probe: 1e8)
    with fake_runners():
        result = jaxspec.benchmark(target, [tiny.prompt(20)], draft="ngram", max_tokens=61, kernels="xla", **tiny.USUAL)
    assert (result.plain.tokens_per_second, result.plain.first_token_seconds) == pytest.approx((100, 0.1))
    assert (result.speculative.prompt_tokens_per_second, result.speed_up) == pytest.approx((200, 30 / 14))
    # A plain step reads 52,368 float32 weights, and on average 50.5 positions of 512 bytes from the KV cache.
    assert result.bandwidth_share == pytest.approx(100 * (4 * 52_368 + 50.5 * 512) / 1e8)


def test_the_time_of_a_packed_chunk_counts_once(target):
    prompts, options = [tiny.prompt(12, seed) for seed in range(4)], {"depth": 0, "max_batch": 4, "chunk_tokens": 64}
    with fake_runners():
        plain = jaxspec.benchmark(target, prompts, max_tokens=16, kernels="xla", **options).plain
    assert (plain.tokens_per_second, plain.prompt_tokens_per_second) == pytest.approx((4 / 0.01, 48 / 0.05))


@pytest.mark.parametrize(
    ("options", "temperature"), [({"top_k": -1, "top_p": 1, "min_p": 0}, 0), ({"top_k": 5}, 1), ({"seed": 3}, 1)]
)
def test_a_benchmark_samples_only_if_an_option_asks_for_it(target, monkeypatch, options, temperature):
    seen, admit = set(), FakeRunner.admit
    monkeypatch.setattr(FakeRunner, "admit", lambda *args: seen.add(float(args[2].temperature)) or admit(*args))
    with fake_runners():
        jaxspec.benchmark(target, [[1]], max_tokens=3, kernels="xla", **tiny.USUAL | options)
    assert seen == {temperature}


def test_the_table_for_a_sampled_batch_shows_acceptance_and_equal_outputs(target):
    options = {"max_batch": 2, "temperature": 1, "max_tokens": 9, "kernels": "xla", **tiny.USUAL}
    result = jaxspec.benchmark(target, [[1], [2], [3]], draft=target, **options)
    assert result.bandwidth_share is None
    assert "1.00 1.00 1.00 1.00" in str(result)
    assert "equal for 4 of 4" in str(result)


def test_the_bytes_of_a_step_leave_out_the_embedding_and_idle_experts(tmp_path):
    model = tiny.model("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16)
    engine = jaxspec.Engine(tiny.save(model, tmp_path), None, kernels="xla")
    sizes = {name: 4 * weight.numel() for name, weight in model.named_parameters() if "embed" not in name}
    weights, cache = sum(size / 4 if "experts" in name else size for name, size in sizes.items()), 2 * 2 * 2 * 16 * 4
    assert bandwidth.plain_step_bytes(engine.loaded.target, engine.core.cache_config, 50) == weights + 50 * cache


def test_each_kind_of_record_is_read_as_a_prompt():
    user, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
    given = ["Hi", {"turns": ["Hi", "More"]}, {"messages": [user, answer]}, {"text": "Hi"}, [1, 2]]
    assert [one.content for one in questions.read_questions(given, None)] == [[user]] * 3 + ["Hi", [1, 2]]
    assert len(questions.read_questions(None, None)) == 6


@pytest.mark.parametrize(("name", "header"), [("prompts", ""), ("a.txt", ""), ("a.list", ""), ("a.csv", "prompt\n")])
def test_each_line_is_one_prompt_however_long(tmp_path, name, header):
    lines = ["One", "word " * 3328, "Three"]
    (path := tmp_path / name).write_text(header + "\n\n".join(lines))
    for given in [path, [path], tmp_path] if name == "a.txt" else [path, [path]]:
        found = questions.read_questions(given, None)
        assert [one.content for one in found] == [[{"role": "user", "content": line}] for line in lines]
        assert found[2].location == f"Line {5 + bool(header)} of {path}"


def test_a_line_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "MAX_RECORD_CHARACTERS", 10)
    (tmp_path / "prompts").write_text("One\n" + "x" * 11)
    with pytest.raises(JaxspecError, match=r"Line 2 .* over 10 characters"):
        questions.read_questions(tmp_path / "prompts", None)


def test_a_prompts_tools_and_keywords_reach_the_chat_template(engine, monkeypatch):
    chat, tools, tokenizer = [{"role": "user", "content": "Hi"}], [{"name": "clock"}], engine("model").tokenizer
    monkeypatch.setattr(tokenizer, "chat_template", "{{ tools | tojson }}{{ mode }}" + tokenizer.chat_template)
    (question,) = questions.read_questions(
        [{"messages": chat, "tools": tools, "chat_template_kwargs": {"mode": 1}}], None
    )
    expected = tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True, mode=1)["input_ids"]
    assert questions.encode(engine("model"), question, jaxspec.SamplingParams()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": []}, "no records"),
        ({"prompts": "absent.jsonl"}, "does not exist"),
        ({"prompts": [[1], tiny.prompt(200)]}, "Record 1 .* max_context"),
        ({"n": 2}, "n of 1"),
        ({"limit": 0}, "limit"),
        ({"dept": 1}, "Did you mean 'depth'"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(target, compilations, options, message):
    with pytest.raises(JaxspecError, match=message):
        jaxspec.benchmark(target, **options)
    assert not compilations
