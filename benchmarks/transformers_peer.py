"""transformers' own `generate` as columns of the benchmark: plain, and assisted by a small model."""

import time
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun.models.hub import locate
from forerun.tools.bench.prompts import Case
from forerun.tools.bench.runs import Column, Timing


class _Clock:
    """A streamer. Its first call brings the prompt, and its second the first tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def columns(target: str, assistant: str, threads: int, max_tokens: int) -> dict[str, Column]:
    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(locate(target))
    model, small = (
        AutoModelForCausalLM.from_pretrained(locate(name), dtype="auto") for name in (target, assistant)
    )

    def generate(case: Case, max_tokens: int = max_tokens, **flags: Any) -> Timing:
        inputs = tokenizer.apply_chat_template(case.messages, add_generation_prompt=True, return_tensors="pt")
        clock, started = _Clock(), time.perf_counter()
        output = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens, streamer=clock, **flags)
        ids = output[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        return Timing(text, len(ids), clock.times[1] - started, clock.times[-1] - clock.times[1])

    generate(Case(0, "", "Say hello."), 4, assistant_model=small)
    return {
        "transformers bf16": generate,
        "transformers bf16, assisted": partial(generate, assistant_model=small),
    }
