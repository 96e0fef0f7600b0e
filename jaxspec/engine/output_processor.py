"""Turns a request's outputs into text, stream pieces and a `Completion`. Stop strings are found here."""

from typing import Any

from jaxspec.engine.detokenizer import Detokenizer
from jaxspec.engine.message_parser import Output
from jaxspec.inputs.text import Tokenizer
from jaxspec.outputs.completion import Completion, FinishReason, Piece, Stats
from jaxspec.outputs.marks import Mark, Span, mark_of
from jaxspec.scheduler.request import Request, RequestOutput


class OutputProcessor:
    """Follows one request. `completion` is set once the request has finished or has hit a stop string."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, depth: int):
        self.request, self._tokenizer, self._depth = request, tokenizer, depth
        self.completion: Completion | None = None
        self._sent_tokens = self._sent_characters = 0
        self._is_updating = False
        self._restart()

    def update(self) -> None:
        """Reads the request's new outputs. If Ctrl-C interrupted the last call, it reads them all again."""
        if self.completion:
            return
        if self._is_updating:
            self._restart()
        self._is_updating = True
        try:
            for output in self.request.outputs[self._outputs_read :]:
                self._outputs_read += 1
                if finish_reason := self._read(output):
                    self._detokenizer.finish(self._may_stop(len(self._token_ids) - 1))
                    finish_reason = "stop" if self._detokenizer.stopped else finish_reason
                    self._complete(finish_reason, output.error if finish_reason == "error" else None)
                    break
        except Exception as error:  # A tokenizer's error fails this request, and not the caller that is stepping.
            self._complete("error", f"Its output could not be decoded: {error!r}")
        self._is_updating = False

    def next_piece(self) -> Piece | None:
        """Returns what is new since the last piece, or None if nothing is."""
        self.update()
        if len(self._token_ids) == self._sent_tokens and not self.completion:
            return None
        start, text = self._sent_characters, self.completion.text if self.completion else self._detokenizer.safe_text
        spans = [Span(part, self._marks[index]) for index, part in self._detokenizer.parts(start, len(text))]
        logprobs, top_logprobs = self._logprobs_from(self._sent_tokens)
        piece = Piece(
            text[start:], self._token_ids[self._sent_tokens :], self.completion, spans, logprobs, top_logprobs
        )
        self._sent_tokens, self._sent_characters = len(self._token_ids), start + len(piece.text)
        return piece

    def _restart(self) -> None:
        params = self.request.params
        self._detokenizer = Detokenizer(
            self._tokenizer,
            params.stop or (),
            self.request.prompt,
            skip_special_tokens=params.skip_special_tokens,
            include_stop=params.include_stop_str_in_output,
        )
        self._logprobs: list[tuple[float, dict[int, float]]] = []
        self._token_ids: list[int] = []
        self._marks: list[Mark] = []
        self._outputs_read = 0

    def _read(self, output: RequestOutput) -> FinishReason | None:
        for index, token in enumerate(output.token_ids):
            is_stop_token = output.finish_reason == "stop" and index == len(output.token_ids) - 1
            self._detokenizer.add(token, self._may_stop(len(self._token_ids)), is_stop_token)
            self._token_ids.append(token)
            self._logprobs += output.logprobs[index : index + 1]
            is_forced = any(output.forced[index : index + 1])
            self._marks.append("forced" if is_forced else mark_of(index, output.drafted, output.accepted))
            if self._detokenizer.stopped:
                return "stop"
        return output.finish_reason

    def _may_stop(self, token_index: int) -> bool:
        return token_index >= (self.request.params.min_tokens or 0)

    def _logprobs_from(self, start: int) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        if self.request.params.logprobs is None:
            return None, None
        entries = self._logprobs[start:]
        return [chosen for chosen, _ in entries], [top for _, top in entries]

    def _message(self, finish_reason: FinishReason, last_part: str) -> dict[str, Any] | None:
        if not (request := self.request).message_parser:
            return None
        text, token_ids, dropped = self._detokenizer.text, self._token_ids, self._detokenizer.dropped
        ends_with_eos = finish_reason == "stop" and token_ids[-1] in request.eos_token_ids
        if ends_with_eos and request.params.include_stop_str_in_output:
            # The chat template ends the turn itself when the message is sent again.
            text, token_ids, dropped = text.removesuffix(last_part), token_ids[:-1], ""
        return request.message_parser.parse(Output(text, token_ids, dropped, is_cut_short=not ends_with_eos))

    def _complete(self, finish_reason: FinishReason, error: str | None) -> None:
        params, outputs, text = self.request.params, self.request.outputs[: self._outputs_read], self._detokenizer.text
        logprobs, top_logprobs = self._logprobs_from(0)
        prompt_logprobs = {position: entry for one in outputs for position, entry in one.prompt_logprobs.items()}
        parts = dict(self._detokenizer.parts(0, len(text)))
        self.completion = Completion(
            text=text,
            token_ids=self._token_ids,
            finish_reason=finish_reason,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            prompt_logprobs=None if params.prompt_logprobs is None else [None, *prompt_logprobs.values()],
            stats=_stats(outputs, len(self._token_ids), self._depth),
            error=error,
            spans=[Span(parts.get(index, ""), mark) for index, mark in enumerate(self._marks)],
            prompt_token_ids=list(self.request.prompt),
            message=self._message(finish_reason, parts.get(len(self._token_ids) - 1, "")),
        )


def _stats(outputs: list[RequestOutput], token_count: int, depth: int) -> Stats:
    """A stop string may have cut the last output short, so only the first `token_count` tokens are counted."""
    stats, counted = Stats([], [0] * depth, [0] * depth, reused_tokens=outputs[0].chunk_start or 0), 0
    for output in outputs:
        if output.chunk_start is None:
            stats.decode_seconds += output.seconds
        else:
            stats.prompt_seconds += output.seconds
        returned = min(len(output.token_ids), token_count - counted)
        if counted and returned:  # The first token comes from the prompt, and belongs to no step.
            stats.tokens_by_step.append(returned)
            # If the output ends on an accepted draft, the later drafts count as neither accepted nor rejected.
            for position in range(returned if output.accepted >= returned else output.drafted):
                stats.drafted[position] += 1
                stats.accepted[position] += position < output.accepted
        counted += returned
    return stats
