"""All that the kernels need to know of one pass, in one array that goes to the device in one copy."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from forerun.engines.cuda.cache import PagedCache
from forerun.engines.cuda.device import Device
from forerun.engines.cuda.launch import MAX_ROWS

_SPARE_ENTRIES = 2**16


class Row(NamedTuple):
    cache: PagedCache
    place: int  # among the KV cache's rows since its last `keep`
    token: int
    wanted: bool


class Tile(NamedTuple):
    """Neighbouring rows of one KV cache that attend together, and the paths from the kept tokens to them."""

    first: int
    rows: int
    kept: int
    lowest: int  # of its rows' positions
    table: int  # where the addresses of the KV cache's pages start in the lists
    trails: int  # and where its paths do: [path][depth], each entry a slot, or -1 past the path's end
    paths: int
    depth: int


class Parts(NamedTuple):
    """Views of the array. The wanted rows come first."""

    counts: torch.Tensor  # of rows and of tiles; then the same of the wanted ones
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    tables: torch.Tensor
    owners: torch.Tensor  # the path of its tile that a row lies on
    tiles: torch.Tensor
    lists: torch.Tensor


class Plan:
    def __init__(self, device: Device, context_length: int) -> None:
        # Room for one row's path, which may be as long as the context, and for its pages.
        sizes = [4, *[MAX_ROWS] * 5, MAX_ROWS * len(Tile._fields), 2 * context_length + _SPARE_ENTRIES]
        self._array = torch.zeros(sum(sizes), dtype=torch.int64, device=device.place)
        self._staged = device.staging(self._array)
        self._fixed = sum(sizes[:-1])
        self._host = [part.numpy() for part in self._staged.split(sizes)]
        self.parts = Parts(*self._array.split(sizes))

    def send(self, rows: Sequence[Row], tile_rows: int) -> bool:
        """False if the rows are too many for one plan, which a single row never is."""
        if len(rows) > MAX_ROWS:
            return False
        rows = sorted(rows, key=lambda row: not row.wanted)
        lists: list[int] = []
        tables: dict[PagedCache, int] = {}
        tiles: list[Tile] = []
        owners: list[int] = []
        for cache, places in _tiled(rows, tile_rows):
            if cache not in tables:
                tables[cache] = len(lists)
                lists += cache.addresses()
            paths, own = _cover(cache, places)
            kept, lowest, depth = cache.length, min(cache.positions[i] for i in places), max(map(len, paths))
            tiles.append(
                Tile(len(owners), len(own), kept, lowest, tables[cache], len(lists), len(paths), depth)
            )
            owners += own
            for path in paths:
                lists += [kept + place for place in path] + [-1] * (depth - len(path))
        if len(lists) > len(self._host[-1]):
            return False
        wanted = sum(row.wanted for row in rows)
        values = (
            [len(rows), len(tiles), wanted, sum(tile.first < wanted for tile in tiles)],
            [row.token for row in rows],
            [row.cache.positions[row.place] for row in rows],
            [row.cache.length + row.place for row in rows],
            [tables[row.cache] for row in rows],
            owners,
            [field for tile in tiles for field in tile],
            lists,
        )
        for part, own in zip(self._host, values, strict=True):
            part[: len(own)] = own
        used = self._fixed + len(lists)
        self._array[:used].copy_(self._staged[:used], non_blocking=True)
        return True


def _tiled(rows: Sequence[Row], size: int) -> Iterator[tuple[PagedCache, list[int]]]:
    for (cache, _), run in groupby(rows, lambda row: (row.cache, row.wanted)):
        places = [row.place for row in run]
        for start in range(0, len(places), size):
            yield cache, places[start : start + size]


def _cover(cache: PagedCache, places: Sequence[int]) -> tuple[list[list[int]], list[int]]:
    """The fewest paths that hold all these rows, and one of them for each row."""
    paths: list[list[int]] = []
    owners: dict[int, int] = {}
    for place in reversed(places):
        if place not in owners:
            paths.append(cache.trail(place))
            owners |= dict.fromkeys(paths[-1], len(paths) - 1)
    return paths, [owners[place] for place in places]
