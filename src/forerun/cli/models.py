"""`forerun models`, `forerun pull` and `forerun rm`"""

import json
import sys
from collections.abc import Sequence
from typing import Any

import click

from forerun.cli import terminal
from forerun.cli.flags import ModelFlags, flag
from forerun.errors import ForerunError
from forerun.loading.listing import Listed, describe
from forerun.loading.pull import pull_pair
from forerun.models.hub.entries import Entry, cached_entries, scan
from forerun.models.hub.owners import with_owner
from forerun.models.hub.remote import format_size
from forerun.models.hub.removal import named_entry, plan_removal, remove

_KINDS = {"head": "draft head", "adapter": "adapter", "incomplete": "incomplete", "other": "not runnable"}
# The load options that decide which files are fetched, and whether the model is refused.
_PULL_FLAGS = ("draft", "engine", "revision", "quantize", "adapter", "trust_remote_code")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def models(as_json: bool) -> None:
    """List the cached models, with their sizes, engines and default drafters. It needs no network."""
    listed = [describe(entry) for entry in cached_entries(scan())]
    whole = {each.entry.name for each in listed if each.kind in ("model", "head")}
    records = [_record(each, whole) for each in listed]
    if as_json:
        print(json.dumps(records, indent=1))
    elif not listed:
        terminal.note("No model is cached; `forerun pull MODEL` fetches one.")
    else:
        _print_columns([("NAME", "SIZE", "ENGINE", "DRAFTER"), *map(_row, records)])
        for each in listed:
            if each.problem:
                terminal.note(f"{each.entry.name}: {each.problem}")


def _record(each: Listed, whole: set[str]) -> dict[str, Any]:
    is_model = each.kind == "model"
    return {
        "name": each.entry.name,
        "revision": each.revision,
        "bytes": each.entry.size,
        "kind": each.kind,
        "engine": each.engine,
        "drafter": each.drafter.name if each.drafter else "lookup" if is_model else None,
        "drafter_cached": (each.needs is None or each.needs in whole) if is_model else None,
    }


def _row(record: dict[str, Any]) -> tuple[str, str, str, str]:
    name = record["name"] + f" --revision {record['revision']}" * (record["revision"] != "main")
    drafter = record["drafter"] or f"({_KINDS[record['kind']]})"
    drafter += " (not cached)" * (record["drafter_cached"] is False)
    return name, format_size(record["bytes"]), record["engine"] or "-", drafter


def _print_columns(rows: Sequence[Sequence[str]]) -> None:
    """A row stays one line at any width, so that a name can be copied, or found by grep."""
    rows = [[terminal.inert(cell).replace("\n", " ") for cell in row] for row in rows]
    names, sizes, engines, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, size, engine, drafter in rows:
        print(f"{name:{names}}  {size:>{sizes}}  {engine:{engines}}  {drafter}")


@click.command(params=[*map(flag, _PULL_FLAGS)])
@click.argument("name", metavar="MODEL", help="A Hugging Face name, or NAME:Q4_K_M for a GGUF file.")
def pull(name: str, **flags: Any) -> None:
    """Download what loading a model would: its own files, and those of its drafter."""
    if not name:
        raise ForerunError("The model's name is empty; give one, as in `forerun pull owner/model`.")
    loading = ModelFlags.read(flags, name)
    with terminal.loading() as progress:
        drafter = pull_pair(loading, loading.draft, progress)
    terminal.note(f"{loading.model} is ready{f', and so is its drafter {drafter}' if drafter else ''}.")


@click.command()
@click.argument("names", metavar="MODEL...", nargs=-1, required=True, help="As `forerun models` lists them.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def rm(names: tuple[str, ...], yes: bool) -> None:
    """Remove models from the Hugging Face cache, which other programs share. It asks first."""
    entries = cached_entries(cache := scan())
    meant = [with_owner(name, terminal.note, to_load=False) for name in names]
    chosen = list(dict.fromkeys(named_entry(name, entries) for name in meant))
    plan = plan_removal(chosen, entries, cache)
    _say_what_goes(chosen, [describe(entry) for entry in entries])
    if not yes:
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise ForerunError("There is no terminal to ask in, so nothing was removed; pass --yes.")
        print(f"Remove {'it' if len(chosen) == 1 else 'them'}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
            terminal.note("Nothing was removed.")
            raise click.exceptions.Exit(1)
        if _footprint(chosen, cached_entries(scan())) != _footprint(chosen, entries):
            raise ForerunError("The cache has changed meanwhile, so nothing was removed; run this again.")
    remove(plan)
    terminal.note(f"Removed {', '.join(entry.name for entry in chosen)}.")


def _say_what_goes(chosen: Sequence[Entry], listed: Sequence[Listed]) -> None:
    staying = [each for each in listed if each.entry not in chosen]

    def users(name: str) -> str:
        return " and ".join(each.entry.name for each in staying if each.needs == name)

    for each in (each for each in listed if each.entry in chosen):
        entry = each.entry
        revisions = f" in {len(entry.commits)} revisions" * (len(entry.commits) > 1)
        terminal.note(f"{entry.name}: {format_size(entry.size)}{revisions}", "bold")
        if entry.damage:
            terminal.note(f"  All of its repository goes, since that is damaged: {entry.damage}", "")
        if needing := users(entry.name):
            terminal.note(
                f"  It is the drafter or base of {needing}, whose next load downloads it again.", ""
            )
        if each.needs and any(other.entry.name == each.needs for other in staying):
            also = (
                f"It is also that of {others}" if (others := users(each.needs)) else "Nothing listed needs it"
            )
            terminal.note(f"  Its {'base' if each.base else 'drafter'} {each.needs} stays. {also}.", "")


def _footprint(chosen: Sequence[Entry], entries: Sequence[Entry]) -> set[tuple[str, int, int]]:
    """Of the repositories that are touched. A download into one of them changes it."""
    touched = {entry.repository for entry in chosen}
    return {(it.name, it.size, len(it.files)) for it in entries if it.repository in touched}
