"""A checkpoint's generation config, as the settings that a call starts from."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from forerun.api.settings import checked, real_number, whole_number
from forerun.decoding.constraints import GenerationRules
from forerun.errors import ForerunError

# Fields that we do not apply, each with the value that turns it off.
_UNAPPLIED: dict[str, object] = {
    "encoder_repetition_penalty": 1, "epsilon_cutoff": 0, "eta_cutoff": 0,
    "exponential_decay_length_penalty": None, "guidance_scale": 1, "return_timestamps": False,
    "sequence_bias": [], "stop_strings": [], "top_h": None, "typical_p": 1,
}  # fmt: skip


def checkpoint_defaults(config: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Decoding is greedy unless the config asks to sample."""
    if unapplied := [name for name, off in _UNAPPLIED.items() if config.get(name) not in (None, off)]:
        warnings.warn(
            f"Not applying these fields of generation_config.json: {', '.join(unapplied)}.", stacklevel=1
        )
    if (beams := config.get("num_beams")) not in (None, 1):
        warnings.warn(
            f"generation_config.json suggests num_beams={beams}, which a call must ask for.", stacklevel=1
        )
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    try:
        defaults = checked({name: config.get(name) for name in names}, vocab_size)
        defaults["rules"] = _rules(config, vocab_size)
        if (penalty := config.get("length_penalty")) is not None:
            defaults["length_penalty"] = real_number("length_penalty", penalty, -10, 10)
    except ForerunError as error:
        raise ForerunError(f"In the model's generation config, {error}") from error
    early = config.get("early_stopping")
    defaults["early_stopping"] = early if early == "never" else early is True
    return defaults | {"temperature": defaults.get("temperature", 1.0) if config.get("do_sample") else 0.0}


def _rules(config: Mapping[str, Any], vocab_size: int) -> GenerationRules | None:
    def ids(name: str, value: object, most: float = vocab_size - 1) -> list[int]:
        listed = value if isinstance(value, list | tuple) else [value]
        return [whole_number(f"a token id in {name}", token, 0, most) for token in listed]

    found: dict[str, Any] = {}
    for field in fields(GenerationRules):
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
    return GenerationRules(**found) if any(found.values()) else None
