"""Small local tasks for lm-evaluation-harness, and the values that a backend gives for each of their documents."""

import json

import lm_eval
from lm_eval.tasks import TaskManager

QUESTIONS = [
    {"question": "What melts in the sun?", "choices": ["ice", "granite", "a steel nail"], "answer": 0},
    {"question": "Which bird swims?", "choices": ["the crow", "the duck", "the owl"], "answer": 1},
    {"question": "What is two and two?", "choices": ["3", "5", "4"], "answer": 2},
    {"question": "Think of a long day. " * 7 + "What follows it?", "choices": ["night", "noon"], "answer": 0},
]
TEXTS = [
    {"text": "Rain."},
    {"text": "The ferry left at six, and the café on the pier closed soon after. " * 5},
    {"text": "A kettle hums, then whistles.\nSomeone always comes."},
]
OPENINGS = [
    {"opening": "The capital of France is", "ending": " Paris"},
    {"opening": "One, two, three,", "ending": " four"},
    {"opening": "The road went on and on. " * 6 + "At its end stood", "ending": " a house"},
]
TASKS = {
    "choice": {
        "documents": QUESTIONS,
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "num_fewshot": 1,
        "metric_list": [{"metric": "acc"}],
    },
    "perplexity": {
        "documents": TEXTS,
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "byte_perplexity"}],
    },
    "generation": {
        "documents": OPENINGS,
        "output_type": "generate_until",
        "doc_to_text": "opening",
        "doc_to_target": "ending",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 24},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write(folder):
    for name, task in TASKS.items():
        config, data = {"task": name, "dataset_path": "json", "test_split": "test", **task}, folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(document) + "\n" for document in config.pop("documents")))
        config["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    return folder


def evaluate(model, folder, **options):
    """Returns the metrics of each task, and the model's responses to each task's requests."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    results = lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)
    samples = results["samples"]
    return results["results"], {name: [one for row in samples[name] for one in row["filtered_resps"]] for name in TASKS}
