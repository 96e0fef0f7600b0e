"""The public entry point for training. It validates the options, and then starts or resumes a run."""

import dataclasses
import math
import os
import time
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.drafters.trained_head import STATE_FOLDER
from jaxspec.convert.files import staging
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.store import quiet_orbax
from jaxspec.errors import OptionError, OutputError, TrainingError
from jaxspec.inputs.records import Data
from jaxspec.train import initial, tasks
from jaxspec.train.checkpoints import Checkpoints
from jaxspec.train.progress import Point, TrainProgress
from jaxspec.train.run import Run
from jaxspec.train.teacher import Teacher, engine_sizes
from jaxspec.utils import validation
from jaxspec.utils.jax_settings import default_jax_settings
from jaxspec.utils.progress import progress_bar

DEFAULT_MINUTES = 30


@dataclasses.dataclass(frozen=True)
class Training:
    """A finished run. `out` is the head's folder, and `curve` lists the evaluations. The last is of the saved head."""

    out: Path
    curve: list[Point]

    @property
    def acceptance(self) -> list[float]:
        return self.curve[-1].acceptance

    def __str__(self) -> str:
        return f"Wrote {self.out}\n{_describe(self.curve[-1])}"


@default_jax_settings()
def train_head(
    model: str | os.PathLike,
    out: str | os.PathLike,
    data: Any = None,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    init: str | os.PathLike | None = None,
    resume: bool = False,
    depth: int = 3,
    draft_vocab_size: int = 8192,
    batch_size: int | None = None,
    feature_gb: float = 2.0,
    seed: int = 0,
    revision: str | None = None,
    progress: bool | None = None,
) -> Training:
    """Trains an MTP head for a frozen model. Use it as `Engine(model, draft=out)`.

    Args:
        model: The target model, in any form that `Engine` accepts.
        out: The head's folder. It holds the training state, and after the first evaluation also a usable head.
        data: Prompts, chats or text: a file, a folder, a list of paths or an iterable of records. By default the
            target generates its own data.
        minutes, steps: The total budget, including earlier parts of a resumed run. The run ends when either is used
            up. The default is 30 minutes.
        init: The head to start from: "mtp" for the checkpoint's own, or the folder of a trained head.
        resume: Continue from the checkpoint in `out`, if there is one. Only the budget may differ.
        depth: How many consecutive draft tokens are trained. The head runs at any depth.
        draft_vocab_size: How many of the most frequent tokens the head can draft.
        batch_size: Rows of 256 tokens in a step, over all devices. The default is 4 on a CPU, else 16 per device.
        feature_gb: The most disk space that the target's stored hidden states may take.
        seed: Fixes the generated data, the initial weights and the order of the rows.
        revision: The model's branch, tag or commit on the hub.
        progress: Show or hide progress. By default it shows in a terminal or a notebook.
    """
    began, path, resume = time.monotonic(), staging.output_path(out), validation.boolean("resume", resume)
    minutes = None if minutes is None else validation.real("minutes", minutes, 0, 1e7, above=True)
    steps = None if steps is None else validation.integer("steps", steps, 1)
    progress = validation.boolean_or_none("progress", progress)
    default_batch = 4 if jax.default_backend() == "cpu" else 16 * jax.local_device_count()
    settings: dict[str, Any] = {
        "depth": validation.integer("depth", depth, 1, 8),
        "draft_vocab_size": validation.integer("draft_vocab_size", draft_vocab_size, 1),
        "batch_size": None if batch_size is None else validation.integer("batch_size", batch_size, 1, 4096),
        "feature_gb": validation.real("feature_gb", feature_gb, 0, 1e6, above=True),
        "seed": validation.integer("seed", seed, 0),
    }
    if jax.process_count() > 1:
        raise OptionError("Training uses the devices of one host. Run it without jax.distributed.")
    _check_output(path, resume)
    records = None if data is None else Data(data, exclude=path)

    checkpoint = open_model(Source(model, revision, "model"))
    tokenizer, config = checkpoint.tokenizer, checkpoint.config
    if settings["feature_gb"] < (min_gb := 4 * initial.ROW_TOKENS * (2 * config.hidden_size + 5) * 2 / 1e9):
        raise OptionError(
            f"feature_gb must be at least {math.ceil(min_gb * 1e4) / 1e4} for this model, not {feature_gb}."
        )
    if records and records.can_be_reread:
        tasks.check(records, tokenizer, config.vocab_size)
    start = initial.Start.of(init, checkpoint)
    settings["draft_vocab_size"] = min(settings["draft_vocab_size"], config.vocab_size)
    settings |= {"model": checkpoint.fingerprint, "init": start.name}
    settings |= {"data": records and records.identity, "data_digest": records and records.digest()}
    settings |= {"keywords_digest": records and records.keywords_digest()}
    with staging.writing(path), quiet_orbax():
        (folder := path / STATE_FOLDER / "checkpoints").mkdir(parents=True, exist_ok=True)
        checkpoints = Checkpoints(folder)
        new_settings = settings | {"batch_size": batch_size or default_batch}
        train_progress = checkpoints.load_progress() or TrainProgress(new_settings, DEFAULT_MINUTES)
        saved = train_progress.settings
        _check_same_settings(saved, settings | {"batch_size": batch_size or saved["batch_size"]}, path)
        if minutes or steps:
            train_progress.minutes, train_progress.steps = minutes, steps
        teacher = Teacher(model, revision=revision, **engine_sizes(checkpoint, tasks.GENERATED_TOKENS))
        encoding_args = tokenizer, config.vocab_size, teacher.max_context
        teacher_tasks = (
            tasks.from_records(records, *encoding_args) if records else tasks.from_seed_prompts(seed, *encoding_args)
        )
        with progress_bar(100, "%", progress, bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}") as bar:
            run = Run(checkpoint, teacher, start, train_progress, path, began)
            run.finish(teacher_tasks, checkpoints, _Display(bar, train_progress))
    return Training(path, train_progress.curve)


class _Display:
    """Shows a progress bar for the budget, and prints a line above it for each evaluation."""

    def __init__(self, bar: tqdm, train_progress: TrainProgress):
        self._bar, self._shown = bar, len(train_progress.curve)

    def __call__(self, train_progress: TrainProgress, activity: str) -> None:
        for point in train_progress.curve[self._shown :] if not self._bar.disable else ():
            self._bar.write(_describe(point), file=self._bar.fp)
        self._shown = len(train_progress.curve)
        self._bar.set_description_str(
            f"{activity}: {train_progress.written:,} tokens, step {train_progress.step}", refresh=False
        )
        self._bar.update(100 * train_progress.budget_fraction - self._bar.n)


def _describe(point: Point) -> str:
    return (
        f"Step {point.step}, {point.minutes:.1f} min, {point.tokens:,} tokens: loss {point.loss:.3f}, held-out "
        f"acceptance by depth {' '.join(f'{share:.3f}' for share in point.acceptance)}"
    )


def _check_output(out: Path, resume: bool) -> None:
    """Refuses a folder that is in use. A run that stopped before its first checkpoint may be overwritten."""
    names = set(os.listdir(out)) if os.path.isdir(out) and os.access(out, os.R_OK) else set()
    has_checkpoint = any(out.glob(f"{STATE_FOLDER}/checkpoints/*[0-9]"))
    if names and not has_checkpoint and (names != {STATE_FOLDER} or not (out / STATE_FOLDER / "checkpoints").is_dir()):
        raise OutputError(f"{out} exists, and holds no run to resume. Name a new folder; --init starts from a head.")
    if not resume and has_checkpoint:
        raise OutputError(f"{out} holds a run. Continue it with --resume, or name a new folder.")


def _check_same_settings(saved: dict[str, Any], given: dict[str, Any], out: Path) -> None:
    for name, value in given.items():
        if name in ("data_digest", "keywords_digest"):
            # Older runs have no digest, and neither has data that can be read only once.
            if value and saved.get(name) and saved[name] != value:
                raise TrainingError(
                    f"The data has changed since the run in {out} began. Restore it, or name a new folder."
                )
        elif saved[name] != value:
            change = "with other weights" if name == "model" else f"of {saved[name]!r}, not {value!r}"
            raise TrainingError(f"The run in {out} began with a {name} {change}. Use the same, or name a new folder.")
