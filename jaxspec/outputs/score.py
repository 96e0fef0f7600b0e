"""The result that scoring returns."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely one continuation is after its prompt, by the target's log-softmax of its unedited logits.

    Attributes:
        logprob: The sum of `logprobs`.
        logprobs: The logprob of each token, given the prompt and the tokens before it.
        token_ids: The continuation's tokens.
        is_greedy: Whether each token is the likeliest one at its position.
    """

    logprob: float
    logprobs: list[float]
    token_ids: list[int]
    is_greedy: bool
