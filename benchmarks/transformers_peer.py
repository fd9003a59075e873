"""transformers' own `generate` as columns of the benchmark: plain, and assisted."""

import time
from typing import Any

import torch
import transformers

from forerun.decoding.engine import SAMPLE_RATE
from forerun.engines.transformers.loading import read_model
from forerun.frontend.audio import read_audio
from forerun.models.checkpoint import read_config
from forerun.models.hub import locate, transformers_files
from forerun.tools.bench.prompts import Case
from forerun.tools.bench.runs import Column, Timing

PLAIN, ASSISTED = "transformers", "transformers, assisted"
_TRIAL_TOKENS = 12


class _Clock(transformers.StoppingCriteria):
    """Notes when tokens first arrive. Beam search and Whisper take no streamer."""

    first: float | None = None

    def __call__(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        self.first = self.first or time.perf_counter()
        return torch.zeros(len(ids), dtype=torch.bool)


def _load(name: str, widen: bool) -> tuple[Any, Any]:
    folder = locate(name, files=transformers_files(with_code=False))
    model = read_model(folder, read_config(folder), False)
    return model.float() if widen else model, transformers.AutoTokenizer.from_pretrained(folder)


def is_faster_in_fp32(target: str, case: Case) -> bool:
    """It may be, on a CPU that has no bf16 instructions."""
    speeds = {}
    for widen in (False, True):
        generate = columns(target, None, _TRIAL_TOKENS, widen=widen)[PLAIN]
        generate(case)
        timing = generate(case)
        speeds[widen] = (timing.tokens - 1) / timing.decode_seconds
    print(
        f"transformers' trial: {speeds[False]:.2f} tokens/s as stored, {speeds[True]:.2f} in fp32", flush=True
    )
    return max(speeds, key=speeds.get)


def columns(
    target: str, assistant: str | None, max_tokens: int, num_beams: int = 1, widen: bool = False
) -> dict[str, Column]:
    """The assistant may be "lookup". transformers has no assisted beam search. `widen` asks for fp32."""
    transformers.logging.set_verbosity_error()
    model, tokenizer = _load(target, widen)
    help_: dict[str, Any] = {"prompt_lookup_num_tokens": 10}
    if assistant not in ("lookup", None):
        small, its_tokenizer = _load(assistant, widen)
        help_ = {"assistant_model": small}
        if small.config.vocab_size != model.config.vocab_size:
            help_ |= {"tokenizer": tokenizer, "assistant_tokenizer": its_tokenizer}

    def inputs(case: Case) -> Any:
        if case.audio is not None:
            features = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
            return features(read_audio(case.audio), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        if tokenizer.chat_template is None:
            return tokenizer(case.prompt, return_tensors="pt")
        return tokenizer.apply_chat_template(case.messages, add_generation_prompt=True, return_tensors="pt")

    def generate(case: Case, **flags: Any) -> Timing:
        clock, started, given = _Clock(), time.perf_counter(), inputs(case)
        output = model.generate(
            **given,
            do_sample=False,
            num_beams=num_beams,
            max_new_tokens=max_tokens,
            stopping_criteria=transformers.StoppingCriteriaList([clock]),
            return_dict_in_generate=True,
            **flags,
        ).sequences[0]
        ended = time.perf_counter()
        if case.audio is not None:
            lead = output.tolist().index(model.generation_config.no_timestamps_token_id) + 1
        else:
            lead = 1 if model.config.is_encoder_decoder else given["input_ids"].shape[1]
        ids = output[lead:].tolist()
        text = tokenizer.decode(ids, skip_special_tokens=True)
        return Timing(text, len(ids), clock.first - started, ended - clock.first, ids)

    def assisted(case: Case) -> Timing:
        """With no tokens where it fails, as it does on some prompts across tokenizers."""
        try:
            return generate(case, **help_)
        except RuntimeError as error:
            print(f"  assisted generation failed on line {case.line}: {error}")
            return Timing("", 0, 0.0, 0.0)

    return {PLAIN: generate} | ({ASSISTED: assisted} if assistant and num_beams == 1 else {})
