"""Draws a reply's rounds in trace.png: each tree with its accepted path, and the times. Needs matplotlib.

python examples/plot_trace.py [MODEL]
python examples/plot_trace.py FILE.jsonl    # the last reply that --trace wrote there
"""

import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import forerun

PROMPT = "Write three short rules for a library. Start each with 'In the library, please'."


def generated(name):
    with forerun.load(name, draft="quantized") as model:
        return [asdict(each) for each in model.generate(PROMPT, max_tokens=64, trace=True).trace]


def stored(path):
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return [line for line in lines if line["time"] == lines[-1]["time"]]


def draw_tree(axes, x, round_, colours):
    """Upwards from the root, with the nodes of a depth side by side. A node's area is its chance."""
    places, taken = {None: (x, 0)}, Counter()
    widest = max(Counter(node["depth"] for node in round_["tree"]).values(), default=1)
    for index, node in enumerate(round_["tree"]):
        places[index] = x + 0.7 * taken[node["depth"]] / widest, node["depth"]
        taken[node["depth"]] += 1
        accepted, colour = index in round_["accepted"], colours[node["source"]]
        edge = zip(places[node["parent"]], places[index], strict=True)
        axes.plot(*edge, color="0.2" if accepted else "0.8", linewidth=1, zorder=0)
        size = 8 + 50 * (node["chance"] or node["q"] or 0)
        axes.scatter(*places[index], size, edgecolors=colour, facecolors=colour if accepted else "white")


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    rounds = stored(name) if name.endswith(".jsonl") else generated(name)
    figure = Figure(figsize=(11, 6), layout="constrained")
    trees, times = figure.subplots(2, sharex=True, height_ratios=[2, 1])

    sources = sorted({node["source"] for each in rounds for node in each["tree"]})
    colours = {source: f"C{index}" for index, source in enumerate(sources)}
    for x, each in enumerate(rounds):
        draw_tree(trees, x, each, colours)
    for source, colour in colours.items():
        trees.scatter([], [], color=colour, label=source)
    trees.scatter([], [], edgecolors="0.4", facecolors="white", label="not accepted")
    trees.set(ylabel="depth in the draft tree", ylim=(0, None))
    trees.yaxis.set_major_locator(MaxNLocator(integer=True))

    verify, draft = ([1000 * each[key] for each in rounds] for key in ("verify_seconds", "draft_seconds"))
    times.bar(range(len(rounds)), verify, color="0.75", label="verifying")
    times.bar(range(len(rounds)), draft, bottom=verify, color="0.3", label="drafting")
    times.set(xlabel="round", ylabel="ms")
    times.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=7, frameon=False)
    figure.savefig("trace.png", dpi=130)
    print(
        f"trace.png shows {len(rounds)} rounds, which gave {sum(len(it['tokens']) for it in rounds)} tokens."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
