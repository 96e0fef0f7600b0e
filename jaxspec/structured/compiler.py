"""Compiles the `structured_outputs` option for one tokenizer, with llguidance."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from llguidance import LLMatcher, LLTokenizer, grammar_from

from jaxspec.errors import OptionError
from jaxspec.inputs.text import Tokenizer
from jaxspec.structured import vocabulary
from jaxspec.structured.constraint import Constraint

# With one way to write each separator, the grammar forces more tokens, and a model cannot loop on whitespace.
ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMPACT: Any = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}
# A reasoning model has one of these pairs of tokens, which open and close its thought.
THOUGHT_MARKERS = (("<think>", "</think>"), ("<|channel>", "<channel|>"))
Thought = Literal["none", "may start", "may start on a new line", "has started", "must end"]
MOST_CACHED = 32


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: tuple[int, ...]):
        self._tokenizer, self._vocab_size, self._eos_token_ids = tokenizer, vocab_size, eos_token_ids
        self._compiled: dict[str, LLMatcher] = {}

    def constraint(self, option: Mapping[str, Any], prompt: Sequence[int]) -> Constraint:
        """Returns a new constraint for one sample. It raises if the grammar is bad or unsupported."""
        if self._tokenizer is None or not self._eos_token_ids:
            lacking = "tokenizer files" if self._tokenizer is None else "EOS token to end an output with"
            raise OptionError(f"structured_outputs cannot be used, because this model has no {lacking}.")
        thought = self._thought_after(prompt)
        if not option.get("reasoning", True):
            thought = "must end" if thought == "has started" else "none"
        if option.get("reasoning") and not self._markers:
            raise OptionError(f"reasoning is set, but this model has no {THOUGHT_MARKERS[0][1]} token or its like.")
        key = json.dumps([option, thought])
        if (matcher := self._compiled.get(key)) is None:
            if len(self._compiled) >= MOST_CACHED:
                self._compiled.clear()
            matcher = self._compiled[key] = self._compile(option, thought)
        return Constraint(matcher, self._vocab_size, self._eos_token_ids)

    def thought_length(self, prompt: Sequence[int], output: Sequence[int]) -> int:
        """Returns how many of a constrained output's tokens come before the match, the closing marker included."""
        if not self._markers:
            return 0
        start, end = self._markers
        if end in output:
            return output.index(end) + 1
        return len(output) if start in output or self._thought_after(prompt) == "has started" else 0

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        return vocabulary.describe(self._tokenizer, self._vocab_size, self._eos_token_ids)

    @functools.cached_property
    def _markers(self) -> tuple[int, int] | None:
        added = self._tokenizer.get_added_vocab()
        return next(((added[start], added[end]) for start, end in THOUGHT_MARKERS if {start, end} <= {*added}), None)

    @functools.cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(token for text, token in self._tokenizer.get_added_vocab().items() if not text.isspace())

    def _thought_after(self, prompt: Sequence[int]) -> Thought:
        """A chat template may open the thought, or close it at once. Only the prompt's last turn counts."""
        if not self._markers:
            return "none"
        last = next((token for token in reversed(prompt) if token in (*self._markers, *self._eos_token_ids)), None)
        if last in self._markers:
            return "has started" if last == self._markers[0] else "none"
        # GLM's prompt ends with the role's token, and the model itself writes the newline before its thought.
        return "may start on a new line" if prompt[-1] in self._added_ids else "may start"

    def _compile(self, option: Mapping[str, Any], thought: Thought) -> LLMatcher:
        tokens, kind = self._vocabulary, next(key for key in GRAMMAR_OF if key in option)
        try:
            matcher = LLMatcher(tokens, self._after_thought(GRAMMAR_OF[kind](option), thought), log_level=0)
            matcher.compute_bitmask()  # Some faults show only now.
        except ValueError as error:
            problem = str(error)
        else:
            if not (problem := matcher.get_error()):
                return matcher
        raise OptionError(f"The {kind} in structured_outputs cannot be used: {problem.partition('<state>')[0].strip()}")

    def _after_thought(self, grammar: str, thought: Thought) -> str:
        """The thought is part of the grammar, so it may end at any position among a step's drafts."""
        if thought == "none" or not self._markers:
            return grammar
        # llguidance takes either Lark text, or JSON that lists grammars.
        answer, *others = json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
        start, end = self._markers
        text, closing = "/(?s:.*)/", rf"<[{end}]> /[ \n]{{0,2}}/"
        whole = f"<[{start}]> {text} {closing}"
        before = {
            "may start": f"({whole})?",
            "may start on a new line": rf'("\n"? {whole})?',
            "has started": f"{text} {closing}",
            "must end": closing,
        }
        lark = f"start: {before[thought]} @answer"
        return json.dumps({"grammars": [{"lark_grammar": lark}, answer | {"name": "answer"}, *others]})


def _json_grammar(option: Mapping[str, Any]) -> str:
    if pattern := option.get("whitespace_pattern"):
        return LLMatcher.grammar_from_json_schema(option["json"], overrides={"whitespace_pattern": pattern})
    if option.get("disable_any_whitespace"):
        return LLMatcher.grammar_from_json_schema(option["json"], overrides=COMPACT)
    return LLMatcher.grammar_from_json_schema(option["json"], defaults=ONE_LINE)


def _choice_grammar(option: Mapping[str, Any]) -> str:
    """As one terminal, any number of choices stays within the parser's limits."""
    return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, option["choice"]))


GRAMMAR_OF: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "json": _json_grammar,
    "regex": lambda option: grammar_from("regex", option["regex"]),
    "choice": _choice_grammar,
    "grammar": lambda option: grammar_from("grammar", option["grammar"]),
}
