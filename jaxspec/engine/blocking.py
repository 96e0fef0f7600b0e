"""Waits for calls in the caller's own thread, which runs the steps."""

from collections.abc import Generator, Iterable

from jaxspec.engine.calls import Call, StreamCall
from jaxspec.engine.output_processor import OutputProcessor
from jaxspec.engine.stepper import Stepper
from jaxspec.outputs.completion import Piece
from jaxspec.utils.progress import progress_bar

Group = list[OutputProcessor]  # These are the samples of one prompt.


def finish(stepper: Stepper, call: Call, progress: bool | None) -> None:
    show = False if progress is None and call.unfinished == 1 else progress
    try:
        with progress_bar(call.unfinished, " completions", show) as bar:
            while call.unfinished:
                bar.update(len(stepper.advance([call])[0]))
    finally:
        stepper.abandon(call)


def next_piece(stepper: Stepper, call: StreamCall) -> Piece:
    while not (piece := stepper.advance([call])[0]):
        pass
    return piece


def as_completed(
    stepper: Stepper, groups: Iterable[tuple[int, Group]], window: int
) -> Generator[tuple[int, Group], None, None]:
    """Yields each group as it finishes, and reads the next only while fewer than `window` requests are unfinished.

    `groups` is read without the lock, since it may block or use the engine. If it raises, the groups before that point
    are yielded first, so that no work is lost.
    """
    call, source, has_more, failure = Call([], window), iter(groups), True, None
    owners: dict[OutputProcessor, tuple[int, Group, set[OutputProcessor]]] = {}
    try:
        while has_more or call.unfinished:
            try:
                while has_more and call.unfinished < window:
                    index, group = next(source)
                    owners |= dict.fromkeys(group, (index, group, set(group)))
                    call.waiting += group
            except StopIteration:
                has_more = False
            except Exception as error:
                has_more, failure = False, error
            for processor in stepper.advance([call])[0] if call.unfinished else ():
                index, group, unfinished = owners.pop(processor)
                unfinished.remove(processor)
                if not unfinished:
                    yield index, group
        if failure:
            raise failure
    finally:
        stepper.abandon(call)
