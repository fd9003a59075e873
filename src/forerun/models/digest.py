"""Digests of plain values, and of weights at a small part of the cost of loading them."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash
from numpy.typing import NDArray

_CHUNK = 2**21
_THREADS = min(os.cpu_count() or 1, 8)  # eight together keep up with memory


def digest(*values: object) -> str:
    """Of what JSON can hold. The order of a mapping's keys counts."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def digest_bytes(data: NDArray[np.uint8]) -> str:
    """Every byte counts. SHA-256 would take as long as packing, so each chunk gives only its checksum."""
    chunks = [data[start : start + _CHUNK].data for start in range(0, len(data), _CHUNK)]
    with ThreadPoolExecutor(_THREADS) as pool:
        return digest(len(data), *(pool.map if len(chunks) > 1 else map)(xxhash.xxh3_128_hexdigest, chunks))
