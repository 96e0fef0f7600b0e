"""The training loop, which collects features, takes optimiser steps, and periodically evaluates and saves."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.drafters import trained_head
from jaxspec.convert.drafters.trained_head import STATE_FOLDER
from jaxspec.errors import TrainingError
from jaxspec.train import initial, optimiser
from jaxspec.train.batches import Batches, rank_tokens
from jaxspec.train.checkpoints import Checkpoints
from jaxspec.train.export import export
from jaxspec.train.features import Features
from jaxspec.train.progress import MIN_TOKENS, Point, TrainProgress
from jaxspec.train.tasks import GENERATED_TOKENS
from jaxspec.train.teacher import Task, Teacher
from jaxspec.train.trainer import HeadTrainer
from jaxspec.train.unroll import TRAINING

# A run evaluates and saves at this many even intervals, and also whenever this many seconds have passed without a save.
EVALUATIONS, MAX_SECONDS_UNSAVED = 8, 600
# At most this many tokens are held out, and at most this many are used to initialise a new head.
HELD_OUT_TOKENS, INIT_TOKENS = 4096, 16384


class Run:
    """One training run. Every decision follows from its `TrainProgress`, so a resumed run acts as if never stopped."""

    def __init__(
        self,
        model: Checkpoint,
        teacher: Teacher,
        start: initial.Start,
        progress: TrainProgress,
        out: Path,
        began: float,
    ):
        self._teacher, self._start, self.progress, self._out = teacher, start, progress, out
        self._clock_origin, self._settings = began - progress.seconds, progress.settings
        self._config = trained_head.describe(model, start.layer, self._settings["draft_vocab_size"])
        self._head = trained_head.build(self._config, model, TRAINING)
        self._dtype = model.tensors.main_dtype
        max_bytes = int(self._settings["feature_gb"] * 1e9)
        self._features = Features(out / STATE_FOLDER / "features.bin", model.config.hidden_size, max_bytes)
        self._features.check_size(progress.held_out + progress.written)
        self._prepared: tuple[HeadTrainer, Batches] | None = None
        self._losses: list[float] = []

    def finish(
        self, tasks: Iterator[Task], checkpoints: Checkpoints, show: Callable[[TrainProgress, str], None]
    ) -> None:
        """Runs until the budget is used up. `show` is called with the progress and the name of the current activity."""
        progress, step_tokens = self.progress, self._settings["batch_size"] * initial.ROW_TOKENS
        group_tokens = min(self._teacher.max_batch * GENERATED_TOKENS, self._features.capacity // 4)
        tasks = itertools.islice(tasks, progress.tasks, None)
        if progress.step:
            self._prepare(checkpoints)
        while self._update_clock() < 1 or not progress.step:
            if wanted := progress.tokens_to_collect(group_tokens, self._features.capacity, step_tokens):
                # Save first, because new features may overwrite ones that a resumed run would need to repeat its steps.
                self._evaluate_and_save(checkpoints)
                show(progress, "Collecting data")
                self._collect(tasks, wanted)
                checkpoints.save(progress, self._arrays())
                continue
            show(progress, "Training")
            interval = int(EVALUATIONS * progress.training_fraction)
            self._step(*self._prepared or self._prepare(checkpoints))
            unsaved_seconds = (
                progress.seconds - 60 * progress.curve[-1].minutes if progress.curve else progress.training_seconds
            )
            if int(EVALUATIONS * self._update_clock()) > interval or unsaved_seconds > MAX_SECONDS_UNSAVED:
                self._evaluate_and_save(checkpoints)
        if not self._evaluate_and_save(checkpoints):
            self._export()  # The process may have been killed between the last checkpoint and its export.
        show(progress, "Done")

    def _update_clock(self) -> float:
        """Updates the elapsed time, and returns the fraction of training that is done."""
        self.progress.seconds = time.monotonic() - self._clock_origin
        return self.progress.training_fraction

    @property
    def _ring(self) -> range:
        """Returns the positions in the feature file that hold training data. They follow the held-out ones."""
        return range(self.progress.held_out, self._features.capacity)

    def _collect(self, tasks: Iterator[Task], wanted: int) -> None:
        """Runs the target on enough tasks for about `wanted` tokens, and stores their features."""
        progress, began, group = self.progress, time.monotonic(), []
        while wanted > 0 and (task := next(tasks, None)):
            group.append(task)
            wanted -= len(task.tokens) + task.new_tokens
        first_seed = self._settings["seed"] * 2**32 + progress.tasks
        traces = self._teacher.run(group, first_seed, began + progress.collection_seconds_left) if group else []
        entries = self._features.to_entries(traces)
        if not progress.held_out:
            progress.held_out = min(len(entries) // 4, HELD_OUT_TOKENS)
            self._features.write(entries[: progress.held_out], 0, range(progress.held_out))
            entries = entries[progress.held_out :]
        self._features.write(entries, progress.written, self._ring)
        progress.tasks, progress.written, progress.exhausted = (
            progress.tasks + len(group),
            progress.written + len(entries),
            wanted > 0,
        )
        progress.gathering_seconds += time.monotonic() - began
        self._update_clock()
        if progress.exhausted and progress.written < MIN_TOKENS // 8:
            raise TrainingError(
                f"The data has only {progress.held_out + progress.written} tokens. "
                "Give more, or give none so that the model generates its own."
            )

    def _prepare(self, checkpoints: Checkpoints) -> tuple[HeadTrainer, Batches]:
        """Builds the trainer and its batches, and restores the trainer from the checkpoint if the run has taken steps.

        The draft vocabulary and a new head's weights come from the features that were collected before the first step.
        """
        target, head, settings, ring = (
            self._teacher.target,
            self._head,
            self._settings,
            self._ring[: self.progress.written],
        )
        saved = checkpoints.load_arrays() if self.progress.step else None
        size = settings["draft_vocab_size"]
        token_ids = saved[0] if saved else rank_tokens(self._features.count_tokens(ring, target.vocab_size), size)
        initial.copy_vocabulary(head, target, token_ids)
        self._start.copy_to(head)
        depth = max(settings["depth"], len(head.steps))
        batches = Batches(self._features, target, head.vocabulary, settings["batch_size"], depth, settings["seed"])
        if self._start.head is None:
            sample = self._features.read(0, min(len(ring), INIT_TOKENS), ring)
            initial.initialise(
                head, batches.embed(sample["token"]), sample["state"].astype(np.float32), settings["seed"]
            )
        self._prepared = HeadTrainer(head, depth, settings["batch_size"], jax.local_devices()), batches
        if saved:
            self._prepared[0].restore(saved[1:])
        return self._prepared

    def _step(self, trainer: HeadTrainer, batches: Batches) -> None:
        progress, began = self.progress, time.monotonic()
        batch, candidates = batches.for_step(progress.step, self._ring[: progress.written])
        rate_scale = optimiser.learning_rate_scale(progress.step, progress.training_fraction)
        if not math.isfinite(loss := trainer.update(batch, candidates, rate_scale)):
            kept = (
                f"the head and the checkpoint of step {progress.curve[-1].step}" if progress.curve else "only its data"
            )
            raise TrainingError(f"The loss became NaN at step {progress.step + 1}. {self._out} keeps {kept}.")
        self._losses.append(loss)
        progress.step += 1
        progress.training_seconds += time.monotonic() - began

    def _evaluate_and_save(self, checkpoints: Checkpoints) -> bool:
        """Evaluates, checkpoints and exports the head. Returns False, and does nothing, if there is no new step."""
        if self._prepared is None or not self._losses:
            return False
        (trainer, batches), progress = self._prepared, self.progress
        acceptance = batches.acceptance(trainer.predict, range(progress.held_out))
        tokens = progress.held_out + progress.written
        progress.curve.append(
            Point(progress.step, progress.seconds / 60, tokens, float(np.mean(self._losses)), acceptance)
        )
        self._losses.clear()
        checkpoints.save(progress, self._arrays())
        self._export()
        return True

    def _arrays(self) -> list[Any]:
        if self._prepared is None:
            return []
        trainer, batches = self._prepared
        return [batches.token_ids, *jax.tree.leaves(trainer.state)]

    def _export(self) -> None:
        assert self._prepared is not None
        config = self._config | {"training": self.progress.curve[-1]._asdict()}
        export(self._prepared[0].trained_head(), config, self._dtype, self._out, self._out / STATE_FOLDER / "export")
