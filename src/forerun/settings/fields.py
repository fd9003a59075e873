"""The one table of fields: what a request, a batch's line or a generation config may hold.

A field that changes the result is honoured, or else refused by name. Only metadata is ignored.
The fields of the library's settings come from their declarations, and all others are listed here.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Literal

from forerun.errors import unsupported
from forerun.settings.call import SETTINGS
from forerun.settings.declaration import ANYWHERE, CHATS, EMPTY, REQUESTS, Place

_CHECKPOINT: Set[Place] = {"checkpoint"}
_PLACES: Mapping[Place, str] = {
    "chat": "in a chat",
    "completions": "in a completion",
    "line": "in a batch's line",
    "checkpoint": "in a generation config",
}


@dataclass(frozen=True)
class Field:
    """Outside its `places` it is refused, unless its value is null or one of `off`, which ask for nothing."""

    verdict: Literal["honoured", "refused", "metadata"]
    places: Set[Place]
    off: tuple[object, ...] = EMPTY
    setting: str | None = None  # the library's setting that it sets
    instead: str | None = None  # the field to send in its place


def _honoured(names: str, places: Set[Place] = REQUESTS, off: tuple[object, ...] = EMPTY) -> dict[str, Field]:
    return dict.fromkeys(names.split(), Field("honoured", places, off))


def _settings() -> Iterator[tuple[str, Field]]:
    for name, setting in SETTINGS.items():
        if not setting.has_field:
            continue
        yield name, Field("honoured" if setting.places else "refused", setting.places, setting.off, name)
        for alias in setting.aliases.split():
            yield alias, Field("honoured", setting.places - _CHECKPOINT, setting.off, name)
        if setting.config_name is not None:
            yield setting.config_name, Field("honoured", setting.places | _CHECKPOINT, setting.off, name)


def _refused(names: str, off: tuple[object, ...] = EMPTY, instead: str | None = None) -> dict[str, Field]:
    return dict.fromkeys(names.split(), Field("refused", frozenset(), off, instead=instead))


def _metadata(names: str) -> dict[str, Field]:
    """Also the fields that only tune a refused one, and those that change nothing but speed."""
    return dict.fromkeys(names.split(), Field("metadata", ANYWHERE))


_SETTINGS = dict(_settings())
_OPENAI = {
    **_honoured("n response_format stream stream_options user safety_identifier prompt_cache_key"),
    **_honoured("messages", CHATS),
    **_honoured("prompt", {"completions", "line"}),
    **_honoured("echo suffix", {"completions"}),
    **_refused("functions", instead="tools"),
    **_refused("function_call", ("none", "auto"), instead="tool_choice"),
    **_refused("modalities", ([], ["text"])),
    **_refused("verbosity", ("medium",)),
    **_refused("best_of", (1,)),
    **_refused("web_search_options", ()),
    **_refused("moderation"),
    **_metadata("model metadata store service_tier prompt_cache_options prompt_cache_retention"),
}
_VLLM = {
    **_honoured("structured_outputs guided_json cache_salt"),
    **_honoured("documents", CHATS),
    **_honoured("add_generation_prompt", CHATS, (True, False)),
    # Only the route's own value: a chat's template writes the special tokens, and a completion gets them.
    **_refused("add_special_tokens", ()),
    **_refused("use_beam_search", instead="num_beams"),
    **_refused("structural_tag", instead="response_format"),
    **_refused("allowed_token_ids", instead="logit_bias"),
    **_refused("truncate_prompt_tokens", (-1,)),
    **_refused("include_reasoning", (True,)),
    **_refused("prompt_logprobs", ()),
    **_refused("chat_template guided_whitespace_pattern prompt_embeds repetition_detection watermarking"),
    **_refused("logprob_token_ids return_tokens_as_token_ids return_token_ids return_token_offsets"),
    **_refused("return_prompt_text return_weight_versions kv_transfer_params ec_transfer_params vllm_xargs"),
    **_metadata("priority request_id session_id stream_interval guided_decoding_backend truncation_side"),
    **_metadata("spaces_between_special_tokens routed_experts_prompt_start"),
    **_metadata("media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs"),
}
_LLAMA_CPP = {
    **_honoured("n_cmpl json_schema cache_prompt"),
    **_refused("repeat_last_n", (-1,)),
    **_refused("grammar_lazy"),
    **_refused("n_probs", instead="logprobs"),
    **_refused("min_keep", (0, 1)),
    **_refused("top_n_sigma t_max_predict_ms", (0, -1)),
    **_refused("adaptive_target", (-1,)),
    **_refused("reasoning_format", ("auto", "deepseek")),
    **_refused("reasoning_budget_message reasoning_budget_start_tag"),
    **_refused("reasoning_budget_end_tag reasoning_budget_end_tags"),
    **_refused("parse_tool_calls", (True,)),
    **_refused("samplers mirostat dry_multiplier xtc_probability dynatemp_range n_indent lora"),
    **_refused("post_sampling_probs return_tokens response_fields preserved_tokens"),
    **_refused("chat_format chat_parser generation_prompt input_prefix input_suffix input_extra"),
    **_metadata("id_slot n_keep n_discard n_cache_reuse message_delimiters backend_sampling"),
    **_metadata("verbose timings_per_token return_progress sse_ping_interval"),
    **_metadata("mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent adaptive_decay"),
    **_metadata("dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers"),
    **_metadata("grammar_triggers reasoning_control"),
}
GENERATION_CONFIG = {
    **{name: field for name, field in _SETTINGS.items() if "checkpoint" in field.places},
    **_honoured("do_sample num_return_sequences", ANYWHERE),
    **_honoured("max_length min_length encoder_no_repeat_ngram_size", _CHECKPOINT),
    **_honoured("suppress_tokens begin_suppress_tokens early_stopping", _CHECKPOINT),
    **_honoured("eos_token_id forced_bos_token_id forced_eos_token_id", _CHECKPOINT, ([],)),
    **_honoured("decoder_start_token_id", _CHECKPOINT, ()),
    **_honoured("length_penalty", _CHECKPOINT, (1,)),
    **_refused("epsilon_cutoff eta_cutoff"),
    **_refused("top_h", ()),
    **_refused("encoder_repetition_penalty guidance_scale num_beam_groups", (1,)),
    **_refused("sequence_bias exponential_decay_length_penalty token_healing max_time return_timestamps"),
    **_refused("penalty_alpha dola_layers constraints force_words_ids diversity_penalty watermarking_config"),
    **_metadata("bos_token_id pad_token_id transformers_version renormalize_logits remove_invalid_values"),
    **_metadata("use_cache cache_implementation cache_config max_cache_len low_memory prefill_chunk_size"),
    **_metadata("compile_config disable_compile continuous_batching_config return_dict_in_generate"),
    **_metadata("output_attentions output_hidden_states output_scores output_logits"),
    **_metadata("use_mtp speculation_type is_assistant num_assistant_tokens num_assistant_tokens_schedule"),
    **_metadata("assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight"),
    **_metadata("assistant_lookbehind target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size"),
}
_OTHERS = {
    **_honoured("system", {"line"}),
    **_honoured("reasoning", CHATS),
    **_refused("format", instead="response_format"),
    **_refused("options top_a mirostat_mode"),
    **_refused("tfs_z", (1,)),
}
FIELDS = {**_OPENAI, **_VLLM, **_LLAMA_CPP, **GENERATION_CONFIG, **_OTHERS, **_SETTINGS}


def unmet(fields: Mapping[str, object], place: Place) -> list[str]:
    """The names of the fields that ask for something which is not supported in `place`."""
    return [
        name
        for name, value in fields.items()
        if name in FIELDS and place not in FIELDS[name].places and value not in (None, *FIELDS[name].off)
    ]


def require_met(fields: Mapping[str, object], place: Place) -> None:
    for name in unmet(fields, place):
        field = FIELDS[name]
        raise unsupported(name, fields[name], f" {_PLACES[place]}" if field.places else "", field.instead)
