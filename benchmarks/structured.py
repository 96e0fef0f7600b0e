"""JSON extraction at batch 1, with and without a schema, beside llama.cpp if it is given. Contestants take turns.

Speeds are those of decoding, without the prompt. Engines write different whitespace, so the table also has the
seconds that one answer takes.
"""

import argparse
import collections
import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_server
import numpy as np
from contestants import LLAMA_CPP_SETTINGS

import jaxspec
from jaxspec.bench.timing import ignore_compile_time

TEXT, INTEGER, NUMBER, BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
MAX_TOKENS = 128
Contestant = Callable[[list[int], Any], tuple[int, float]]  # It returns the decoded tokens and their seconds.


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


TASKS = [
    (
        "Ines Duarte, 41, has been a nurse in Porto since 2009. Write to her at ines@example.com.",
        record(name=TEXT, age=INTEGER, occupation=TEXT, city=TEXT, email=TEXT),
    ),
    (
        "Order 5512 holds three mugs at 8.50 each and one teapot at 24.00. It has not shipped yet.",
        record(
            order_id=INTEGER,
            items={"type": "array", "items": record(product=TEXT, quantity=INTEGER, unit_price=NUMBER)},
            shipped=BOOLEAN,
        ),
    ),
    (
        "The budget review is on 14 March at 10:30 in the Oak Room, with Priya, Tom and Lena.",
        record(title=TEXT, date=TEXT, time=TEXT, location=TEXT, attendees={"type": "array", "items": TEXT}),
    ),
    (
        "I give the Vela X2 headphones two stars. The sound is fine, but the hinge broke within a week.",
        record(product=TEXT, stars=INTEGER, sentiment={"enum": ["positive", "negative"]}, complaint=TEXT),
    ),
    (
        "Flight NX204 leaves Oslo at 07:15 from gate 12 and lands in Vienna at 09:35.",
        record(flight=TEXT, departure=record(city=TEXT, time=TEXT, gate=INTEGER), arrival=record(city=TEXT, time=TEXT)),
    ),
    (
        "The login page crashes in Firefox 128 when the password is empty. It is urgent, and Marek will fix it.",
        record(summary=TEXT, browser=TEXT, priority={"enum": ["low", "medium", "high"]}, assignee=TEXT),
    ),
]


def ours(engine: jaxspec.Engine, *, constrained: bool) -> Contestant:
    def run(prompt: list[int], schema: Any) -> tuple[int, float]:
        engine.sleep()  # Lookup must not copy the answer of an earlier round.
        structure = {"json": schema} if constrained else None
        out = engine.generate(prompt, structured_outputs=structure, temperature=0, max_tokens=MAX_TOKENS)
        assert not constrained or json.loads(out.text).keys() == schema["properties"].keys()
        return sum(out.stats.tokens_by_step), out.stats.decode_seconds

    return run


def theirs(complete: Callable[..., dict[str, Any]]) -> Contestant:
    def run(prompt: list[int], schema: Any) -> tuple[int, float]:
        timings = complete(prompt, MAX_TOKENS, json_schema=schema)
        return timings["predicted_n"] - 1, timings["predicted_ms"] / 1e3

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, nargs=3, metavar=("SERVER", "MODEL_GGUF", "DRAFT_GGUF"))
    parser.add_argument("--settings", nargs="*", default=[*LLAMA_CPP_SETTINGS], help="those of llama.cpp to run")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()

    models = jaxspec.load(args.model, args.draft)
    engines = [ignore_compile_time(jaxspec.Engine(models, max_batch=1, max_context=512)) for _ in range(2)]
    contestants = {"jaxspec, schema": ours(engines[0], constrained=True)}
    contestants["jaxspec, no schema"] = ours(engines[1], constrained=False)
    results = collections.defaultdict(list)
    with contextlib.ExitStack() as servers:
        for setting in args.settings if args.llama_cpp else ():
            server, model, draft = args.llama_cpp
            options = [*LLAMA_CPP_SETTINGS[setting].split(), *(["-md", draft] if "draft" in setting else [])]
            complete = llama_server.serve(server, model, "-c", 512, "-np", 1, "--cache-ram", 0, *options)
            contestants[f"llama.cpp, schema, {setting}"] = theirs(servers.enter_context(complete))
        for turn, (text, schema) in enumerate(TASKS[-1:] + TASKS * args.rounds):
            request = f"Extract {', '.join(schema['properties'])} from this text. Answer with JSON only.\n\n{text}"
            chat = [{"role": "user", "content": request}]
            prompt = models.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            names = [*contestants]
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                result = contestants[name](prompt, schema)
                results[name] += [result] if turn else []  # The first turn is a warm-up.

    print("| Contestant | Tokens/s | Tokens an answer | Seconds an answer |\n" + "|---" * 4 + "|")
    for name, timed in results.items():
        tokens, seconds = np.mean(timed, axis=0)
        print(f"| {name} | {tokens / seconds:.1f} | {tokens:.0f} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
