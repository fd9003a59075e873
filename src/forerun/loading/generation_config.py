"""A checkpoint's generation config, as the settings that a call starts from."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from forerun.decoding.processors import ProcessorConfig
from forerun.errors import ForerunError
from forerun.models.siblings import text_model
from forerun.settings.call import SETTINGS
from forerun.settings.checks import real_number, whole_number
from forerun.settings.fields import GENERATION_CONFIG, unmet
from forerun.text.template.chat_template import ChatTemplate

# transformers' default top_k, and the max_length that its older releases saved when none was set.
_TOP_K, _MAX_LENGTH = 50, 20
_CUTOFFS = ("epsilon_cutoff", "eta_cutoff", "top_h")  # these change nothing in greedy decoding

_NUCLEUS = {"temperature": 0.6, "top_p": 0.95, "top_k": 0}
# The start of a family's name, the marks of thinking in the chat template, and what the makers advise.
_THINKERS = (
    ("", ("<\uff5cAssistant\uff5c>", "</think>"), _NUCLEUS),  # DeepSeek-R1, and what was distilled from it
    ("gpt_oss", ("<|channel|>",), {"temperature": 1.0, "top_p": 1.0, "top_k": 0}),
    ("qwen3", ("</think>",), _NUCLEUS | {"top_k": 20}),
    ("smollm3", ("</think>",), _NUCLEUS),
)


def makers_sampling(
    config: Mapping[str, Any], generation: Mapping[str, Any], template: ChatTemplate | None
) -> Mapping[str, float]:
    """For a known model that thinks, if its checkpoint does not say how to decode."""
    if template is None or generation.get("do_sample") is not None or (generation.get("num_beams") or 1) != 1:
        return {}
    family = text_model(config)[0]
    rows = (
        row
        for start, marks, row in _THINKERS
        if family.startswith(start) and all(map(template.mentions, marks))
    )
    return next(rows, {})


def checkpoint_defaults(config: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Decoding is greedy unless the config asks to sample."""
    given = {name: config[name] for name in GENERATION_CONFIG if config.get(name) is not None}
    lacking = unmet(given, "checkpoint")
    if always := [name for name in lacking if name not in _CUTOFFS]:
        raise ForerunError(
            f"The model's generation config sets {' and '.join(always)}, which Forerun does not support; "
            "take that out of a copy's generation_config.json."
        )
    try:
        defaults = _settings(given, vocab_size) | {
            "processor_config": _processor_config(given, vocab_size),
            "cutoffs": lacking,
        }
        if "length_penalty" in given:
            defaults["length_penalty"] = real_number("length_penalty", given["length_penalty"], -10, 10)
        if given.get("max_length", _MAX_LENGTH) != _MAX_LENGTH:
            defaults["max_length"] = whole_number("max_length", given["max_length"])
    except ForerunError as error:
        raise ForerunError(f"In the model's generation config, {error}") from error
    early = given.get("early_stopping")
    defaults["early_stopping"] = early if early == "never" else early is True
    if given.get("do_sample"):
        return {"temperature": 1.0, "top_k": _TOP_K} | defaults
    return defaults | {"temperature": 0.0}


def _settings(config: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Checked one by one, since a call may resolve their clashes. `_processor_config` reads the bans."""
    settings: dict[str, Any] = {}
    for name, value in config.items():
        if (setting := GENERATION_CONFIG[name].setting) and not hasattr(ProcessorConfig, name):
            # In a config written for vLLM, -1 keeps every token.
            value = 0 if (name, value) == ("top_k", -1) else value
            settings[setting] = SETTINGS[setting].checked(name, value, vocab_size)
    return settings


def _processor_config(config: Mapping[str, Any], vocab_size: int) -> ProcessorConfig | None:
    def ids(name: str, value: object, most: float = vocab_size - 1) -> list[int]:
        listed = value if isinstance(value, list | tuple) else [value]
        return [whole_number(f"a token id in {name}", token, 0, most) for token in listed]

    found: dict[str, Any] = {}
    for field in fields(ProcessorConfig):
        name, value = field.name, config.get(field.name)
        if value is None:
            continue
        if field.type is int:
            found[name] = whole_number(name, value, 0)
        elif name == "bad_words_ids":
            words = value if isinstance(value, list | tuple) else [value]
            found[name] = [word for each in words if (word := ids(name, each))]
        elif "suppress" in name:
            # A token that does not exist needs no suppressing, and transformers lets such ids pass.
            found[name] = [token for token in ids(name, value, float("inf")) if token < vocab_size]
        else:
            found[name] = ids(name, value)
    return ProcessorConfig(**found) if any(found.values()) else None
