"""The error for an unknown keyword. If it is one of transformers or vLLM, the error names ours."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import ParamSpec, TypeVar

from forerun.errors import ForerunError

_P = ParamSpec("_P")
_T = TypeVar("_T")

_WAYS_OUT = {
    "dtype torch_dtype": "weights keep their stored type, unless you pass quantize= to load",
    "quantization quantization_config load_in_8bit load_in_4bit": "pass quantize='int8' or 'int4' to load",
    "device device_map model_impl": "pass engine= to load, or a model that transformers has loaded",
    "max_model_len": "pass context_length= to load",
    "gpu_memory_utilization kv_cache_memory_bytes": "pass cache_gb= to load",
    "enable_lora lora_request": "pass adapter= to load",
    "assistant_model assistant_tokenizer speculative_config": "pass draft= to load",
    "prompt_lookup_num_tokens": "lookup is always on, and draft='lookup' in load drafts with nothing else",
    "num_assistant_tokens num_speculative_tokens": "pass draft_tokens=, or leave the length to the planner",
    "inputs input_ids prompt_token_ids messages": "pass a list of token ids or of messages as the prompt",
    "attention_mask pad_token_id": "leave it out, and pass prompts without padding to generate_many",
    "generation_config sampling_params": "pass its fields as keywords, or per_prompt= to generate_many",
    "n num_return_sequences": "pass n= to generate_many, for all of its prompts",
    "per_prompt": "pass per_prompt= to generate_many",
    "progress use_tqdm": "pass progress= to generate_many",
    "streamer": "call stream, and read its pieces",
    "max_length": "pass max_tokens=, which counts only the reply",
    "min_length": "pass min_tokens=, which counts only the reply",
    "do_sample": "pass temperature=, which is 0 for greedy decoding and above 0 for sampling",
    "beam_width use_beam_search": "pass num_beams=",
    "length_penalty early_stopping forced_bos_token_id forced_eos_token_id begin_suppress_tokens": (
        "only the checkpoint's generation config sets it"
    ),
    "eos_token_id": "pass a list as stop_token_ids=, which adds to the model's end tokens",
    "stopping_criteria max_time": "pass a test of the reply so far as stop_when=",
    "suppress_tokens sequence_bias": "pass logit_bias=, or bad_words_ids= to ban several tokens in a row",
    "logits_processor prefix_allowed_tokens_fn allowed_token_ids watermarking_config": (
        "pass functions from the ids so far and the logits to new logits as logits_processors="
    ),
    "structured_outputs guided_decoding response_format": "pass schema=, choices=, regex= or grammar=",
    "output_scores output_logits return_dict_in_generate": "pass logprobs=True or top_logprobs=",
    "prompt_logprobs": "call score",
    "add_generation_prompt": "a chat always has it, unless you pass continue_final_message=True",
}
_OURS = {name: way_out for names, way_out in _WAYS_OUT.items() for name in names.split()}


def unknown(noun: str, name: object, known: Collection[str], renamed: Mapping[str, str]) -> ForerunError:
    """`renamed` has our names for others that mean the same."""
    text = str(name)
    if text in _OURS:
        way_out = f"{_OURS[text]}."
    elif text in renamed:
        way_out = f"pass {renamed[text]}=."
    elif similar := difflib.get_close_matches(text, known, 1):
        way_out = f"did you mean {similar[0]}?"
    else:
        way_out = f"the {noun}s are {', '.join(known)}."
    return ForerunError(f"There is no {noun} {name!r}; {way_out}")


def checking_keywords(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """In place of Python's TypeError, which names no way out."""
    known = inspect.signature(function).parameters

    @wraps(function)
    def checked(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        for name in keywords.keys() - known.keys():
            raise unknown("argument", name, known, {})
        return function(*arguments, **keywords)

    return checked
