"""The speed-up against gamma as a chart. Needs the extra `plot`."""

from pathlib import Path

from forerun.tools.analyze.analysis import Analysis
from forerun.tools.bench.plot import save


def plot(analysis: Analysis, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="0.8", linewidth=1)
    for each in analysis.drafters:
        [line] = axes.plot(each.machine.curve, label=f"{each.draft} (α {each.alpha:.2f}, c {each.c:.3f})")
        axes.plot(each.formula.curve, ":", color=line.get_color())
        for run in each.sweep:
            axes.plot(run.gamma, run.speedup or 0, "o", color=line.get_color())
    for style, label in ((":", "the paper's formula"), ("-", "with the cost of rows"), ("o", "measured")):
        axes.plot([], [], style, color="0.4", label=label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="draft tokens in a round, γ", ylabel="speed-up", xticks=range(len(analysis.row_costs)))
    axes.set_title(title, fontsize=9, parse_math=False)
    for text in figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)
    save(figure, path)
