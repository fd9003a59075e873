"""BART: an encoder and a decoder with learnt positions, and a layer norm after each residual sum."""

import math

from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.derived import reshaped, rows
from forerun.models.encoder_decoder import Heads, embed, require_both_halves
from forerun.models.fields import Fields, Tensors
from forerun.models.net import MAX_LAYERS, Net, read_function

# Published configs also hold fields of distillation, and of a class that served other families too.
# transformers ignores them all.
_INERT = (
    "activation_dropout", "classif_dropout", "classifier_dropout", "decoder_layerdrop", "dropout",
    "encoder_layerdrop", "gradient_checkpointing", "init_std", "output_past", "prefix", "tokenizer_class",
    "add_bias_logits", "add_final_layer_norm", "extra_pos_embeddings", "force_bos_token_to_be_generated",
    "normalize_before", "normalize_embedding", "num_hidden_layers", "static_position_embeddings",
    "eos_token_ids", "replacing_rate", "save_step", "student_decoder_layers", "student_encoder_layers",
)  # fmt: skip
_SKIPPED_POSITIONS = 2
_PROJECTIONS = "q_proj", "k_proj", "v_proj", "out_proj"


def bart(config: Fields, tensors: Tensors) -> op.Graph:
    require_both_halves(config)
    config.assume(tie_word_embeddings=True)
    config.ignore(*_INERT)
    root = "" if "decoder.embed_positions.weight" in tensors else "model."
    tensors.ignore(rf"{root}(en|de)coder\.version")
    width, vocab_size = config.size("d_model"), config.size("vocab_size")
    encoder, decoder = (
        Net(
            tensors,
            vocab_size=vocab_size,
            context_length=config.size("max_position_embeddings", 1024, most=op.UNLIMITED // 2),
            layers=config.size(layers, most=MAX_LAYERS),
            width=width,
            epsilon=1e-5,
            tied=config.flag("tie_word_embeddings"),
            function=read_function(config, "activation_function", "gelu"),
        )
        for layers in ("encoder_layers", "decoder_layers")
    )
    for name, net in (("encoder", encoder), ("decoder", decoder)):
        count, inner = config.size(f"{name}_attention_heads"), config.size(f"{name}_ffn_dim")
        if width % count:
            raise ForerunError(f"In {config.source}, {name}_attention_heads must divide d_model.")
        heads = Heads(count, width // count, math.sqrt(count / width), _PROJECTIONS, biased=True)
        embed(net, root, name)
        if config.flag("scale_embedding"):
            net.add(op.Scale("stream", math.sqrt(width)))
        stored = net.context_length + _SKIPPED_POSITIONS
        positions = tensors.take(f"{root}{name}.embed_positions.weight", stored, width)
        positions = rows(positions, _SKIPPED_POSITIONS, net.context_length)
        net.add(op.Embed(positions, "place", by_position=True), op.Add("place", "stream"))
        net.layer_norm(f"{root}{name}.layernorm_embedding", "stream")
        for layer in range(net.layers):
            at = f"{root}{name}.layers.{layer}"
            heads.attend(net, f"{at}.self_attn", layer, "stream", block=net is encoder)
            net.layer_norm(f"{at}.self_attn_layer_norm", "stream")
            if net is decoder:
                heads.cross_attend(net, f"{at}.encoder_attn", layer, "stream", encoder)
                net.layer_norm(f"{at}.encoder_attn_layer_norm", "stream")
            net.add(
                op.Linear("stream", [net.projection(f"{at}.fc1", inner, width, "inner", bias=True)]),
                op.Activate(net.function, "inner", "inner"),
                op.Linear("inner", [net.projection(f"{at}.fc2", width, inner, "stream", bias=True)]),
            )
            net.layer_norm(f"{at}.final_layer_norm", "stream" if layer < net.layers - 1 else "normed")
            net.end_layer(layer)
    bias = None
    if "final_logits_bias" in tensors:
        bias = reshaped(tensors.take("final_logits_bias", 1, vocab_size), vocab_size)
    return decoder.logits(bias=bias, encoder=encoder)
