"""Decode speed as a bar chart. Needs the extra `plot`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.errors import ForerunError, needs_extra
from forerun.tools.bench.summary import Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Call this before the benchmark, so that no run is lost to a mistake here."""
    with needs_extra("plot", "A plot"):
        import matplotlib  # noqa: F401
    if path.suffix.lower() not in _SUFFIXES or not path.parent.is_dir():
        raise ForerunError(
            f"Cannot plot to {path}; name a {' or '.join(_SUFFIXES)} file in a folder that exists."
        )


def plot(groups: Mapping[str, Mapping[str, Figures]], title: str, path: Path) -> None:
    """One bar for each column in each group."""
    from matplotlib.figure import Figure

    columns = list(next(iter(groups.values())))
    figure = Figure(figsize=(8, 1.6 + 0.26 * len(groups) * (len(columns) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(columns) + 1)
    for index, column in enumerate(columns):
        figures = [group[column] for group in groups.values()]
        speeds = [each.decode_tokens_per_second or 0 for each in figures]
        places = [place + index * height for place in range(len(groups))]
        labels = [
            f"{speed:.1f} ({each.ratio or 0:.2f}x)" for speed, each in zip(speeds, figures, strict=True)
        ]
        axes.bar_label(axes.barh(places, speeds, 0.9 * height, label=column), labels, padding=3, fontsize=8)
    middles = [place + (len(columns) - 1) * height / 2 for place in range(len(groups))]
    axes.set_yticks(middles, list(groups), parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("decode speed, tokens/s (and its ratio to plain)")
    axes.set_title(title, fontsize=9, parse_math=False)
    figure.legend(loc="outside lower center", ncols=min(3, len(columns)), frameon=False, fontsize=8)
    save(figure, path)


def save(figure: "Figure", path: Path) -> None:
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise ForerunError(f"Cannot write {path} ({error.strerror}); choose another place.") from error
