"""Finding a LoRA adapter, and the tokenizer of the model that it makes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from forerun.engines.cpu.host import usable_cores
from forerun.errors import ForerunError
from forerun.loading.progress import Progress
from forerun.models.adapter.files import Adapter, read_adapter
from forerun.models.checkpoint import CONFIG_FILE
from forerun.models.hub.adapter import locate_adapter, tokenizer_files
from forerun.models.hub.mending import with_cut_files_fetched
from forerun.models.weights import files_in
from forerun.settings.load import Name
from forerun.text.tokenizer.config import read_optional, read_templates


def find_adapter(name: Name, revision: str | None, threads: int | None, progress: Progress) -> Adapter:
    def read() -> Adapter:
        return read_adapter(
            os.fspath(name), locate_adapter(name, revision, progress.say), threads or usable_cores()
        )

    return with_cut_files_fetched(name, progress.say, read)


@contextmanager
def tokenizer_folder(base: Path, adapter: Adapter | None) -> Iterator[Path]:
    """The base's files, and over them those that the adapter brings."""
    if adapter is None or not tokenizer_files(files_in(own := adapter.file.parent)):
        yield base
        return
    files = dict.fromkeys([*tokenizer_files(files_in(base)), CONFIG_FILE], base)
    files |= {file.name: base for file in base.glob("*.py")}
    if "eos_token" in read_optional(own / "tokenizer_config.json"):
        # The base's would overrule the special tokens of a config that transformers 5 has saved.
        files.pop("special_tokens_map.json", None)
    files |= dict.fromkeys(tokenizer_files(files_in(own)), own)
    with TemporaryDirectory() as name:
        (folder := Path(name, base.name or "model")).mkdir()
        for file, source in files.items():
            if not file.endswith(".jinja"):
                (folder / file).symlink_to((source / file).absolute())
        # Files come before any other form of a template.
        for key, text in (_templates(own) or _templates(base)).items():
            path = folder / (
                "chat_template.jinja"
                if key == "default"
                else f"additional_chat_templates/{Path(key).name}.jinja"
            )
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, "utf-8", "replace")
        try:
            yield folder
        except ForerunError as error:
            message = str(error)
            for file, source in files.items():
                message = message.replace(str(folder / file), str(source / file))
            raise type(error)(message.replace(str(folder), str(own))) from error


def _templates(folder: Path) -> dict[str, str]:
    return read_templates(folder, read_optional(folder / "tokenizer_config.json").get("chat_template"))
