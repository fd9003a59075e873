"""The Llama family, which includes SmolLM2."""

from dataclasses import dataclass

import numpy as np

from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.fields import Fields, Tensors


@dataclass(frozen=True)
class Llama:
    vocab_size: int
    context_length: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope_theta: float
    tied: bool
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, config: Fields) -> "Llama":
        config.only("hidden_act", "silu", "swish")
        config.only("rope_interleaved", False)
        config.only("sliding_window")
        theta = config.number("rope_theta", 10000)
        config.only("partial_rotary_factor", 1)
        for rope in (config.group("rope_scaling"), config.group("rope_parameters")):
            rope.only("rope_type", "default")
            rope.only("type", "default")
            rope.only("partial_rotary_factor", 1)
            theta = rope.number("rope_theta", theta)
            rope.finish()
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads, head_size = (
            config.size("num_key_value_heads", heads),
            config.size("head_dim", width // heads),
        )
        if heads % kv_heads or head_size % 2:
            raise ForerunError(
                f"config.json has {heads} heads of size {head_size} over {kv_heads} key-value heads; "
                "the size must be even, and num_key_value_heads must divide num_attention_heads."
            )
        return cls(
            vocab_size=config.size("vocab_size"),
            context_length=config.size("max_position_embeddings", 2048),
            layers=config.size("num_hidden_layers"),
            width=width,
            mlp_width=config.size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=config.number("rms_norm_eps", 1e-6),
            rope_theta=theta,
            tied=config.flag("tie_word_embeddings"),
            attention_bias=config.flag("attention_bias"),
            mlp_bias=config.flag("mlp_bias"),
        )

    def graph(self, tensors: Tensors) -> op.Graph:
        width, mlp = self.width, self.mlp_width
        q_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size

        def norm(name: str) -> op.RmsNorm:
            return op.RmsNorm("stream", tensors.take(f"{name}.weight", width), self.epsilon, "normed")

        def project(name: str, outputs: int, inputs: int, out: str) -> op.Projection:
            biased = self.mlp_bias if ".mlp." in name else self.attention_bias
            bias = tensors.take(f"{name}.bias", outputs) if biased else None
            return op.Projection(
                tensors.take(f"{name}.weight", outputs, inputs), out, bias, add=out == "stream"
            )

        table = tensors.take("model.embed_tokens.weight", self.vocab_size, width)
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / self.head_size
        operations: list[op.Operation] = [
            op.Embed(table, "stream"),
            op.Angles((1 / self.rope_theta**exponents).tolist(), "angles"),
        ]
        for layer in range(self.layers):
            at = f"model.layers.{layer}"
            operations += [
                norm(f"{at}.input_layernorm"),
                op.Linear("normed", [
                    project(f"{at}.self_attn.q_proj", q_width, width, "q"),
                    project(f"{at}.self_attn.k_proj", kv_width, width, "k"),
                    project(f"{at}.self_attn.v_proj", kv_width, width, "v"),
                ]),
                op.Rotate("q", "angles"),
                op.Rotate("k", "angles"),
                op.Remember(layer, "k", "v"),
                *([op.Narrow()] if layer == self.layers - 1 else []),
                op.Attend(layer, "q", self.head_size**-0.5, "attended"),
                op.Linear("attended", [project(f"{at}.self_attn.o_proj", width, q_width, "stream")]),
                norm(f"{at}.post_attention_layernorm"),
                op.Linear("normed", [
                    project(f"{at}.mlp.gate_proj", mlp, width, "gate"),
                    project(f"{at}.mlp.up_proj", mlp, width, "up"),
                ]),
                op.SiluGate("gate", "up", "gate"),
                op.Linear("gate", [project(f"{at}.mlp.down_proj", width, mlp, "stream")]),
            ]  # fmt: skip
        # As in transformers, an output layer that was saved counts, even where the config ties it.
        if "lm_head.weight" in tensors or not self.tied:
            table = tensors.take("lm_head.weight", self.vocab_size, width)
        operations += [norm("model.norm"), op.Linear("normed", [op.Projection(table, "logits")])]
        return op.Graph(
            operations, self.vocab_size, self.context_length, self.layers, self.kv_heads, self.head_size
        )
