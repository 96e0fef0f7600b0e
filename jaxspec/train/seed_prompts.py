"""Seed prompts for training without data. Each is the start of a user's message, which the target continues."""

import random
from typing import Any

from jaxspec.errors import TrainingError

PLACEHOLDER = "\ue000"  # This stands in for the message while the chat template is rendered.
# `{}` is replaced by a topic. A prompt that introduces a passage makes the target generate the passage too, and then do
# the task on it.
SEED_PROMPTS = (
    "I have a question about {}. What",
    "I have a question about {}. Why",
    "Who",
    "Who was the first",
    "What is the",
    "When did",
    "Where is",
    "Which",
    "How many",
    "How does",
    "Explain how",
    "Explain, for a beginner in {},",
    "Compare",
    "List five",
    "Give me advice on {}:",
    "Write a short story about",
    "Write an email about {} to",
    "Write a paragraph about {} that",
    "Pretend that you work in {}. You are",
    "Write a Python function that",
    "Write a program to",
    "Fix this code:\n```",
    "Solve for x:",
    "Solve this word problem about {}. There are",
    "Here is a maths problem. A shop sells",
    "Work this out step by step: if",
    "Here is a riddle:",
    "Summarise this news report on {}:\n\n",
    "Give the main points of this article.\n\nNews about {}:",
    "Read this passage on {} and answer the question below it.\n\n",
    "Use this text to answer my question.\n\nThe history of {}",
    'Rewrite this note about {} more clearly: "',
    "Extract the names and dates from this text on {}:",
    'Put this into English: "',
    "Translate this sentence about {}",
)
TOPICS = (
    "art", "astronomy", "biology", "business", "cars", "chemistry", "cities", "climate", "computers", "cooking",
    "crime", "economics", "education", "elections", "engineering", "family life", "farming", "film", "football",
    "games", "geography", "government", "health", "history", "languages", "law", "literature", "medicine", "money",
    "music", "philosophy", "physics", "psychology", "religion", "sport", "television", "travel", "war", "wildlife",
)  # fmt: skip


def seed_prompt(index: int, seed: int, tokenizer: Any, vocab_size: int) -> list[int]:
    """Returns the token ids with which generated text number `index` begins."""
    rng = random.Random(f"{seed} {index}")
    if tokenizer is None:
        return [rng.randrange(vocab_size)]
    words = rng.choice(SEED_PROMPTS).format(rng.choice(TOPICS))
    if not tokenizer.chat_template:
        return tokenizer.encode(words)
    try:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": PLACEHOLDER}], tokenize=False)
    except Exception as error:  # A template can raise anything.
        raise TrainingError(f"The model's chat template refused a user's message ({error}). Pass data.") from error
    return tokenizer.encode(chat.partition(PLACEHOLDER)[0] + words, add_special_tokens=False)
