"""The quantization configs whose matrices are E4M3 codes times scales, and nothing else.

The tensors tell which matrices are quantized, and whether one has a scale for each row or a single one.
What a config says of activations and of the KV cache is passed over, since the engine's own are finer.
"""

from collections.abc import Callable

from forerun.models.fields import Fields
from forerun.models.fp8_blocks import BLOCK

Block = tuple[int, int]
"""The outputs and the inputs that share a scale."""

_FORMATS = "float-quantized", "naive-quantized"
_MODULE_LISTS = "exclude_modules", "ignore", "ignored_layers", "modules_to_convert", "modules_to_not_convert"


def read_block(config: Fields) -> Block | None:
    """Of a `quantization_config`, if it has blocks. Another scheme raises an `UnsupportedError`."""
    block = _METHODS[config.choice("quant_method", list(_METHODS), "")](config)
    config.ignore(*_MODULE_LISTS, "kv_cache_scheme")
    config.finish()
    return block


def _fp8(config: Fields) -> Block | None:
    config.assume(weight_block_size=[BLOCK, BLOCK])
    config.ignore("act_per_tensor", "activation_scheme", "dequantize", "weight_per_tensor")
    config.only("fmt", "e4m3")
    config.only("scale_fmt", "float", "ue8m0")
    config.only("expert_dtype", "fp8")
    return _block(config, "weight_block_size")


def _compressed_tensors(config: Fields) -> Block | None:
    config.choice("format", [*_FORMATS, "mixed-precision"], None)
    config.ignore("global_compression_ratio", "quantization_status", "version")
    config.group("sparsity_config").only("format", "dense")
    config.only("transform_config", {})
    blocks = set()
    for group in config.groups("config_groups"):
        group.only("format", *_FORMATS)
        if weights := group.group("weights"):
            blocks.add(_compressed_weights(weights))
    if len(blocks := blocks - {None}) > 1:  # the shape of the scales might fit either
        raise config.unsupported("config_groups")
    return next(iter(blocks), None)


def _compressed_weights(config: Fields) -> Block | None:
    config.choice("type", ["float"], "int")
    config.only("num_bits", 8)
    config.only("symmetric", True)
    config.only("dynamic", False)
    config.only("actorder", False, "static", "weight")
    config.only("strategy", "tensor", "channel", "block")
    config.only("group_size", -1)
    return _block(config, "block_structure")


def _fbgemm(config: Fields) -> None:
    config.ignore("activation_scale_ub")


def _modelopt(config: Fields) -> None:
    config.choice("quant_algo", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN"], None)
    config.ignore("config_groups", "kv_cache_quant_algo", "producer")


def _block(config: Fields, name: str) -> Block | None:
    if name not in config:
        return None
    if not config.is_list(name) or (sizes := config.sizes(name, 2))[1] % BLOCK:
        raise config.unsupported(name)
    return sizes[0], sizes[1]


_METHODS: dict[str, Callable[[Fields], Block | None]] = {
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _fp8,
    "modelopt": _modelopt,
}
