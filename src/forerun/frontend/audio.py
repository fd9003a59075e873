"""Sound as Whisper reads it: one channel of float32 at 16 kHz, for at most 30 seconds."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import SAMPLE_RATE
from forerun.errors import ForerunError, needs_extra, one_line

_MAX_SECONDS = 30
_RATES = range(1_000, 768_001)
_MAX_CHANNELS = 8


def read_audio(audio: object) -> NDArray[np.float32]:
    """From a file, from samples at 16 kHz, or from a pair of samples and their rate."""
    with needs_extra("transformers", "Sound"):
        import soundfile
        import soxr

    if isinstance(audio, str | os.PathLike):
        try:
            with Path(audio).open("rb") as file, soundfile.SoundFile(file) as sound:
                _require_short(sound.frames, sound.samplerate)
                audio = sound.read(dtype="float32"), sound.samplerate
        except (OSError, ValueError, soundfile.SoundFileError) as error:
            cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
            raise ForerunError(
                f"Cannot read {audio} as sound ({str(cause).rstrip('.')}); give a WAV, FLAC, Ogg or MP3 file."
            ) from error
    match audio:
        case tuple((given, Integral() as whole)) if not np.isscalar(given):
            samples, rate = _mono(given), int(whole)
        case _:
            samples, rate = _mono(audio), SAMPLE_RATE
    _require_short(len(samples), rate)
    return (
        samples if rate == SAMPLE_RATE else np.asarray(soxr.resample(samples, rate, SAMPLE_RATE), np.float32)
    )


def _require_short(frames: int, rate: int) -> None:
    if rate not in _RATES:
        raise ForerunError(
            f"The audio's rate is {rate}; give one from {_RATES[0]} to {_RATES[-1]} samples a second."
        )
    if frames > _MAX_SECONDS * rate:
        raise ForerunError(
            f"The audio lasts {frames / rate:.2f} seconds, and Whisper reads {_MAX_SECONDS}; cut it up."
        )


def _mono(given: Any) -> NDArray[np.float32]:
    way_out = (
        "give a file, or samples as floats from -1 to 1 or as int16, with any channels in a second axis."
    )
    try:
        samples = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ForerunError(f"The audio is no array ({one_line(error)}); {way_out}") from error
    if samples.ndim not in (1, 2) or (samples.dtype.kind != "f" and samples.dtype != np.int16):
        raise ForerunError(f"The audio is {samples.dtype} in the shape {samples.shape}; {way_out}")
    if not samples.size or not np.isfinite(samples).all():
        raise ForerunError(f"The audio {'holds NaN or infinity' if samples.size else 'is empty'}; {way_out}")
    if samples.ndim == 2:
        # torch puts the channels first, and soundfile last.
        samples = samples.T if samples.shape[1] > _MAX_CHANNELS else samples
        if samples.shape[1] > _MAX_CHANNELS:
            raise ForerunError(
                f"The audio has the shape {samples.shape}, so over {_MAX_CHANNELS} channels; mix them."
            )
    scaled = samples.astype(np.float32) / (2**15 if samples.dtype == np.int16 else 1)
    return np.asarray(scaled.reshape(len(scaled), -1).mean(1), np.float32)
