"""What transformers only warns of, or does not look at: weights that are skipped, missing or damaged."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import AutoHfQuantizer

from forerun.engines.transformers.quiet import quietly
from forerun.errors import ForerunError
from forerun.files import reading
from forerun.models.finite import not_finite
from forerun.models.quantization import WAY_OUT
from forerun.models.weights import OTHER_PARTS
from forerun.models.zeros import damaged_by_zeros, zero_runs

# Masks and frequencies that older releases saved, and the scales of a KV cache in 8 bits.
_BUFFERS = re.compile(r"(attn|attention)\.(masked_)?bias$|(causal_mask|inv_freq|position_ids|\.[kv]_scale)$")


def require_known_quantization(config: Mapping[str, Any]) -> None:
    """transformers would read the weights of an unknown method as plain numbers."""
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and (method := part.get("quantization_config")):
            with quietly("transformers cannot read the model's quantization_config"):
                if not AutoHfQuantizer.supports_quant_method(method):
                    raise ForerunError(
                        f"The model's quant_method is {method['quant_method']!r:.60}, which transformers "
                        f"does not know; {WAY_OUT}."
                    )


def require_all_used(report: Mapping[str, Any], model: Any, folder: Path) -> None:
    """transformers would make up the missing tensors, and drop the others."""
    kind = type(model).__name__
    if missing := sorted(report["missing_keys"]):
        raise ForerunError(
            f"The weights in {folder} lack {missing[0]}; use a whole checkpoint of a language model."
        )
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise misshapen(f"The weights in {folder}", name, found, expected)
    for name in sorted(report["unexpected_keys"]):
        if not OTHER_PARTS.search(name) and not _BUFFERS.search(name):
            way_out = "use a checkpoint of a language model that transformers knows"
            if getattr(model.config, "auto_map", None):
                way_out += ", or if you trust its own code, pass trust_remote_code=True (--trust-remote-code)"
            raise ForerunError(f"A {kind} has no use for the tensor {name!r:.200} in {folder}; {way_out}.")


def misshapen(weights: str, name: str, found: Sequence[int], expected: Sequence[int]) -> ForerunError:
    return ForerunError(
        f"{weights} disagree with its config: {name} has the shape {tuple(found)}, not {tuple(expected)}; "
        "use the files of one model."
    )


@torch.no_grad()
def require_finite_parameters(model: Any, name: str) -> None:
    for weight in model.parameters():
        plain = type(weight) is torch.nn.Parameter and weight.numel() and not weight.is_meta
        if plain and weight.is_floating_point() and weight.element_size() > 1:
            least, most = weight.aminmax()
            if not (least.isfinite() and most.isfinite()):
                raise not_finite(name)


def refuse_pickled_holes(path: Path) -> None:
    """torch checks none of the archive's checksums. We do, for the members with zeros in them."""
    if not zipfile.is_zipfile(path):
        return  # an older format, or an archive whose end torch will miss
    with reading(path), path.open("rb") as file, zipfile.ZipFile(path) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.header_offset)
        runs = list(zero_runs(file, range(path.stat().st_size)))
        for member, after in zip(members, [*members[1:], None], strict=True):
            end = archive.start_dir if after is None else after.header_offset
            run = next((run for run in runs if run.start < end and member.header_offset < run.stop), None)
            if run is not None and member.CRC and not _is_intact(archive, member):
                raise damaged_by_zeros(path, run)


def _is_intact(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    try:
        with archive.open(member) as content:
            while content.read(2**20):
                pass
    except zipfile.BadZipFile:
        return False
    return True
