"""What `bench` and `analyze` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from forerun.cli.flags import read_settings
from forerun.settings.call import Settings
from forerun.tools.bench.plot import check_plot
from forerun.tools.bench.prompts import BUILT_IN, Case, read_cases

_DEFAULTS: Settings = {"max_tokens": 128, "temperature": 0.0, "seed": 1}
TIMING_FLAGS = (
    click.Option(["--prompts"], type=Path, help='A JSONL file of {"prompt": ..., "task": ...}.'),
    click.Option(["--limit"], type=click.IntRange(1), help="Take only the first so many prompts."),
    click.Option(["--plot", "plot_path"], type=Path, help="Draw a chart in this file."),
    click.Option(["--json", "as_json"], is_flag=True, help="Print every figure as JSON."),
)


def read_workload(flags: Mapping[str, Any]) -> tuple[Settings, list[Case]]:
    if flags["plot_path"] is not None:
        check_plot(flags["plot_path"])
    return _DEFAULTS | read_settings(flags), read_cases(flags["prompts"] or BUILT_IN, flags["limit"])
