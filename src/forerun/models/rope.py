"""RoPE's frequencies and pairs. The frequencies are fixed at load: no kind may follow the length."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.errors import ForerunError
from forerun.models.derived import part
from forerun.models.fields import Fields
from forerun.models.graph import Weight

Floats = NDArray[np.float32]
_KINDS = ("default", "linear", "llama3", "proportional", "yarn")
_TRAINED = "original_max_position_embeddings"
_INFINITE = 1e29  # a divisor that stands for infinity


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float = 1.0
    reach: int = 0  # the context that YaRN opens, which max_position_embeddings need not say


def read_rope(
    config: Fields, head_size: int, context: int, theta: float = 10_000, share: float | None = None
) -> Rope:
    """Of a model with one kind of RoPE, in the older spelling or the newer."""
    theta = config.number("rope_theta", theta)
    return scaled_rope(rope_fields(config), head_size, context, theta, _share(config, share))


def rope_fields(config: Fields) -> Fields:
    older, newer = config.group("rope_scaling"), config.group("rope_parameters")
    fields = older or newer
    if _TRAINED in config:  # as in transformers, it overrules the group's own
        fields.ignore(_TRAINED)
        fields.assume(**{_TRAINED: config.size(_TRAINED)})
    return fields


def read_longrope(config: Fields, head_size: int, context: int, trained: int) -> tuple[Rope, Rope] | None:
    """For up to `trained` positions, and for more. None if the config has another kind."""
    fields, kinds = rope_fields(config), ("longrope", "su", "yarn")  # the last two are its older names
    if "long_factor" not in fields:
        return None
    fields.only("type", *kinds)
    fields.only("rope_type", *kinds)
    fields.only(_TRAINED, trained)
    fields.only("short_mscale")
    fields.only("long_mscale")
    stretch = numerics.log(max(fields.number("factor", context / trained), 1)) / numerics.log(max(trained, 2))
    gain = fields.number("attention_factor", math.sqrt(1 + stretch))
    theta = fields.number("rope_theta", config.number("rope_theta", 10_000))
    share = _share(fields, _share(config, 1))
    plain = np.array(scaled_rope(Fields({}, config.source), head_size, context, theta, share).frequencies)
    short, long = (
        Rope(tuple((plain / fields.numbers(name, len(plain))).tolist()), gain)
        for name in ("short_factor", "long_factor")
    )
    fields.finish()
    return short, long


def scaled_rope(
    fields: Fields, head_size: int, context: int, theta: float, share: float | None = None
) -> Rope:
    """`share` is the default part of a head that gets RoPE, for a family with partial RoPE."""
    kind = fields.choice("rope_type", _KINDS, fields.choice("type", _KINDS, "default"))
    theta, trained = fields.number("rope_theta", theta), fields.size(_TRAINED, context)
    factor = fields.number("factor", context / trained if kind == "yarn" else 1)
    share = _share(fields, 1 if kind == "proportional" else share) or 1
    rotary = int(head_size * share) // 2 * 2
    if head_size % 2 or not 0 < rotary <= head_size or theta <= 1:
        raise ForerunError(
            f"{fields.source} gives RoPE to {head_size * share:g} of a head's {head_size} elements, with "
            f"rope_theta {theta:g}; the size must be even, and rope_theta above 1."
        )
    # Proportional RoPE spreads its frequencies over the whole head, and sets the slow ones to zero.
    size = head_size if kind == "proportional" else rotary
    powers = numerics.power(theta, np.arange(0, size, 2, dtype=np.float32) / size)
    frequencies: Floats = np.float32(1) / powers.astype(np.float32)
    frequencies[rotary // 2 :] = 0
    if "frequency_divisors" in fields:  # GGUF's form of Llama 3's RoPE and of the proportional one
        divisors = np.array(fields.numbers("frequency_divisors", size // 2))
        frequencies = np.where(divisors < _INFINITE, frequencies / divisors, 0).astype(np.float32)
    gain = 1.0
    unscaled: Floats | float = float(kind == "default")  # each frequency's share that stays as it is
    if kind == "llama3":
        low, high = fields.number("low_freq_factor", 1), fields.number("high_freq_factor", 4)
        unscaled = _ramp(frequencies * trained / (2 * math.pi), low, high)
    elif kind == "yarn":
        unscaled = 1 - _yarn_ramp(fields, size, theta, trained)
        # attn_factor is vLLM's, and some makers cancel the usual gain with it.
        usual = _yarn_gain(fields, factor) * fields.number("attn_factor", 1)
        gain = fields.number("attention_factor", usual)
    fields.ignore("mrope_section", "mrope_interleaved")  # text has one position for all three axes
    fields.finish()
    reach = int(min(trained * factor, 2**24)) if kind == "yarn" else 0
    return Rope(tuple((frequencies * (unscaled + (1 - unscaled) / factor)).tolist()), gain, reach)


def pairs_apart(weight: Weight, head_size: int) -> Weight:
    """Of a weight in which the two rows of each RoPE pair are neighbours. Ours lie half a head apart."""
    heads = weight.shape[0] // head_size
    return part(weight, weight.shape, lambda rows: rows.reshape(heads, head_size // 2, 2, -1).swapaxes(1, 2))


def _share(fields: Fields, default: float | None) -> float | None:
    if default is None:
        fields.only("partial_rotary_factor", 1)
        return None
    return fields.number("partial_rotary_factor", default)


def _yarn_gain(fields: Fields, factor: float) -> float:
    slope = 0.1 * float(numerics.log(max(factor, 1)))
    if "mscale" in fields and "mscale_all_dim" in fields:
        return (1 + slope * fields.number("mscale")) / (1 + slope * fields.number("mscale_all_dim"))
    # Engines disagree on what one means without the other.
    fields.only("mscale")
    fields.only("mscale_all_dim")
    return 1 + slope


def _ramp(x: Floats, low: float, high: float) -> Floats:
    return np.clip((x - low) / max(high - low, 1e-3), 0, 1).astype(np.float32)


def _yarn_ramp(fields: Fields, size: int, theta: float, trained: int) -> Floats:
    def pair_that_turns(times: float) -> float:
        return size / 2 * float(numerics.log(trained / (times * 2 * math.pi)) / numerics.log(theta))

    low = pair_that_turns(fields.number("beta_fast", 32))
    high = pair_that_turns(fields.number("beta_slow", 1))
    if fields.choice("truncate", [False, True], True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(size // 2, dtype=np.float32), max(0, low), min(size - 1, high))
