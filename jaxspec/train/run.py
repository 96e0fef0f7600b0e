"""The loop of a run: gather features, take steps, and measure and save now and then."""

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
from jaxspec.train.learner import Learner
from jaxspec.train.progress import FEWEST_TOKENS, Ledger, Point
from jaxspec.train.tasks import WRITTEN_TOKENS
from jaxspec.train.teacher import Task, Teacher
from jaxspec.train.unroll import TRAINING

POINTS, MOST_SECONDS_UNSAVED = 8, 600
HELD_OUT_TOKENS, FITTING_TOKENS = 4096, 16384


class Run:
    """Everything that it does follows from its ledger, so it goes on from a checkpoint as if it had not stopped."""

    def __init__(
        self, model: Checkpoint, teacher: Teacher, start: initial.Start, ledger: Ledger, out: Path, began: float
    ):
        self._teacher, self._start, self.ledger, self._out = teacher, start, ledger, out
        self._zero, self._settings = began - ledger.seconds, ledger.settings
        self._config = trained_head.describe(model, start.layer, self._settings["draft_vocab_size"])
        self._head = trained_head.build(self._config, model, TRAINING)
        self._dtype = model.tensors.main_dtype
        most_bytes = int(self._settings["feature_gb"] * 1e9)
        self._features = Features(out / STATE_FOLDER / "features.bin", model.config.hidden_size, most_bytes)
        self._features.require(ledger.held_out + ledger.written)
        self._learning: tuple[Learner, Batches] | None = None
        self._losses: list[float] = []

    def finish(self, tasks: Iterator[Task], checkpoints: Checkpoints, show: Callable[[Ledger, str], None]) -> None:
        ledger, step_tokens = self.ledger, self._settings["batch_size"] * initial.ROUNDS
        group = min(self._teacher.max_batch * WRITTEN_TOKENS, self._features.capacity // 4)
        tasks = itertools.islice(tasks, ledger.tasks, None)
        if ledger.step:
            self._prepare(checkpoints)
        while self._tick() < 1 or not ledger.step:
            if wanted := ledger.tokens_to_gather(group, self._features.capacity, step_tokens):
                self._measure_and_save(checkpoints)  # New features may replace those that unsaved steps would need.
                show(ledger, "Writing data")
                self._gather(tasks, wanted)
                checkpoints.save(ledger, self._arrays())
                continue
            show(ledger, "Training")
            stage = int(POINTS * ledger.progress)
            self._step(*self._learning or self._prepare(checkpoints))
            unsaved = ledger.seconds - 60 * ledger.curve[-1].minutes if ledger.curve else ledger.training_seconds
            if int(POINTS * self._tick()) > stage or unsaved > MOST_SECONDS_UNSAVED:
                self._measure_and_save(checkpoints)
        if not self._measure_and_save(checkpoints):
            self._export()  # A kill may have come between the last checkpoint and its export.
        show(ledger, "Done")

    def _tick(self) -> float:
        self.ledger.seconds = time.monotonic() - self._zero
        return self.ledger.progress

    @property
    def _ring(self) -> range:
        return range(self.ledger.held_out, self._features.capacity)

    def _gather(self, tasks: Iterator[Task], wanted: int) -> None:
        ledger, began, group = self.ledger, time.monotonic(), []
        while wanted > 0 and (task := next(tasks, None)):
            group.append(task)
            wanted -= len(task.tokens) + task.new_tokens
        first_seed = self._settings["seed"] * 2**32 + ledger.tasks
        traces = self._teacher.run(group, first_seed, began + ledger.gathering_seconds_left) if group else []
        entries = self._features.entries(traces)
        if not ledger.held_out:
            ledger.held_out = min(len(entries) // 4, HELD_OUT_TOKENS)
            self._features.write(entries[: ledger.held_out], 0, range(ledger.held_out))
            entries = entries[ledger.held_out :]
        self._features.write(entries, ledger.written, self._ring)
        ledger.tasks, ledger.written, ledger.exhausted = (
            ledger.tasks + len(group),
            ledger.written + len(entries),
            wanted > 0,
        )
        ledger.gathering_seconds += time.monotonic() - began
        self._tick()
        if ledger.exhausted and ledger.written < FEWEST_TOKENS // 8:
            raise TrainingError(
                f"The data comes to only {ledger.held_out + ledger.written} tokens. Give more, or none."
            )

    def _prepare(self, checkpoints: Checkpoints) -> tuple[Learner, Batches]:
        """The draft vocabulary and a new head's weights come from the features that there are by the first step."""
        target, head, settings, ring = (
            self._teacher.target,
            self._head,
            self._settings,
            self._ring[: self.ledger.written],
        )
        saved = checkpoints.arrays() if self.ledger.step else None
        size = settings["draft_vocab_size"]
        token_ids = saved[0] if saved else rank_tokens(self._features.count_tokens(ring, target.vocab_size), size)
        initial.copy_vocabulary(head, target, token_ids)
        self._start.copy_to(head)
        depth = max(settings["depth"], len(head.steps))
        batches = Batches(self._features, target, head.vocabulary, settings["batch_size"], depth, settings["seed"])
        if self._start.head is None:
            sample = self._features.read(0, min(len(ring), FITTING_TOKENS), ring)
            initial.initialise(
                head, batches.embed(sample["token"]), sample["state"].astype(np.float32), settings["seed"]
            )
        self._learning = Learner(head, depth, settings["batch_size"], jax.local_devices()), batches
        if saved:
            self._learning[0].restore(saved[1:])
        return self._learning

    def _step(self, learner: Learner, batches: Batches) -> None:
        ledger, began = self.ledger, time.monotonic()
        lesson = batches.for_step(ledger.step, self._ring[: ledger.written])
        if not math.isfinite(loss := learner.update(*lesson, optimiser.rate(ledger.step, ledger.progress))):
            kept = f"the head and the checkpoint of step {ledger.curve[-1].step}" if ledger.curve else "only its data"
            raise TrainingError(f"The loss became NaN at step {ledger.step + 1}. {self._out} keeps {kept}.")
        self._losses.append(loss)
        ledger.step, ledger.training_seconds = ledger.step + 1, ledger.training_seconds + time.monotonic() - began

    def _measure_and_save(self, checkpoints: Checkpoints) -> bool:
        """False if no step was taken since the last time."""
        if self._learning is None or not self._losses:
            return False
        (learner, batches), ledger = self._learning, self.ledger
        acceptance = batches.acceptance(learner.guesses, range(ledger.held_out))
        tokens = ledger.held_out + ledger.written
        ledger.curve.append(Point(ledger.step, ledger.seconds / 60, tokens, float(np.mean(self._losses)), acceptance))
        self._losses.clear()
        checkpoints.save(ledger, self._arrays())
        self._export()
        return True

    def _arrays(self) -> list[Any]:
        if self._learning is None:
            return []
        learner, batches = self._learning
        return [batches.token_ids, *jax.tree.leaves(learner.state)]

    def _export(self) -> None:
        assert self._learning is not None
        config = self._config | {"training": self.ledger.curve[-1]._asdict()}
        export(self._learning[0].trained(), config, self._dtype, self._out, self._out / STATE_FOLDER / "export")
