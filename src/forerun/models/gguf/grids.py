"""The grids of the IQ1, IQ2 and IQ3 types, from the gguf package, as native/kernels/grids.h takes them."""

from functools import cache

import numpy as np

GRID_ENTRIES = {
    "IQ1_S": 2048, "IQ1_M": 2048, "IQ2_XXS": 256, "IQ2_XS": 512, "IQ2_S": 1024, "IQ3_XXS": 256, "IQ3_S": 512,
}  # fmt: skip


@cache
def grid(dtype: str) -> tuple[int, ...]:
    """Empty for a type that has none."""
    if dtype not in GRID_ENTRIES:
        return ()
    import gguf

    kind = getattr(gguf.quants, dtype)
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    places = np.arange(ranks.shape[1])
    return tuple((ranks << places % 4 * 8 + places // 4 * 4).sum(1).tolist())
