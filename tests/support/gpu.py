"""The cuda engine for tests: on the GPU if there is one, and else in Triton's interpreter."""

import numpy as np
import triton
from support import families, tiny

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cuda.device import open_device
from forerun.engines.cuda.engine import CudaEngine
from forerun.models.checkpoint import read_checkpoint
from forerun.models.families import read_graph

INTERPRETED = triton.knobs.runtime.interpret
DENSE = [name for name in families.TEXT_ONLY if "moe" not in name and name not in families.RECURRENT]
DENSE += ["gemma4 unified"]


def engine(folder, **options):
    return CudaEngine(read_graph(read_checkpoint(folder)), open_device(), **options)


def one_layer(folder, **fields):
    """Its prompts cost the interpreter little, since only rows with logits get as far as attention."""
    return tiny.save(folder, **{"dtype": np.float16, "num_hidden_layers": 1} | fields)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(8, 259, count).tolist()


def read(model, prompt, cache=None):
    """The KV cache that has kept the prompt, and the bits of its last logits."""
    cache = cache or model.open()
    [logits] = model.run([Rows(cache, prompt, chain_parents(len(prompt)), 1)])
    cache.keep(range(len(prompt)))
    return cache, logits.row(0).tobytes()
