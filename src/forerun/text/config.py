"""What the files beside tokenizer.json declare: added tokens, special tokens and chat templates."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from forerun.files import read_object, reading
from forerun.text.template import ChatTemplate

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerConfig:
    fields: dict[str, Any]  # tokenizer_config.json as it stands
    model_type: str  # of config.json, which can overrule the tokenizer's class
    added_tokens: list[AddedToken]  # in the order of their ids
    special_tokens: list[str]
    end_token: str | None
    chat_template: ChatTemplate | None


def read_config(folder: Path) -> TokenizerConfig:
    """Every file is optional. Where two disagree, the one that transformers prefers wins."""
    path, legacy_path = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
    config = read_object(path) if path.exists() else {}
    legacy = read_object(legacy_path) if legacy_path.exists() else {}
    with reading(legacy_path):
        legacy_named, legacy_listed = _special_tokens(legacy)
    with reading(path):
        named, listed = _special_tokens(config)
        added = _added_tokens(config.get("added_tokens_decoder", {}))
        templates = _inline_templates(config.get("chat_template"))
    if "added_tokens_decoder" not in config:
        named, listed = named | legacy_named, listed + legacy_listed
    templates = _template_files(folder) or templates or _processor_templates(folder)
    model_path = folder / "config.json"
    return TokenizerConfig(
        fields=config,
        model_type=str(read_object(model_path).get("model_type", "")) if model_path.exists() else "",
        added_tokens=added,
        special_tokens=[*named.values(), *listed],
        end_token=named.get("eos_token", legacy_named.get("eos_token")),
        chat_template=ChatTemplate(templates, named) if templates else None,
    )


def _content(token: Any) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    if not isinstance(content, str):
        raise ValueError(f"{token!r} is neither a token's text nor an object with a 'content'")
    content.encode()  # JSON can hold a lone surrogate, which a token cannot.
    return content


def _special_tokens(config: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Those with a name, such as `bos_token`, and those that are only listed."""
    named = {
        key: _content(token)
        for key, token in config.items()
        # Switches such as `add_bos_token` share the suffix.
        if key.endswith("_token") and token is not None and not isinstance(token, bool)
    }
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        return named | {key: _content(token) for key, token in extra.items()}, []
    if not isinstance(extra, list):
        raise ValueError("the additional special tokens must be a list")
    return named, [_content(token) for token in extra]


def _added_tokens(by_id: Any) -> list[AddedToken]:
    if not isinstance(by_id, dict):
        raise ValueError("'added_tokens_decoder' must map ids to tokens")
    tokens = [by_id[key] for key in sorted(by_id, key=int)]
    return [
        AddedToken(_content(token), **{flag: token[flag] for flag in _FLAGS if flag in token})
        for token in tokens
    ]


def _inline_templates(entry: Any) -> dict[str, str]:
    match entry:
        case None | "":
            return {}
        case str():
            return {"default": entry}
        case list() if all(map(_is_named_template, entry)):
            return {item["name"]: item["template"] for item in entry}
    raise ValueError("'chat_template' must be a string, or a list of objects with a 'name' and a 'template'")


def _is_named_template(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("name", "template"))


def _processor_templates(folder: Path) -> dict[str, str]:
    """A multimodal checkpoint may keep its template only for its processor."""
    for path in (folder / "processor_config.json", folder / "chat_template.json"):
        entry = read_object(path).get("chat_template") if path.exists() else None
        with reading(path):
            if templates := _inline_templates(entry):
                return templates
    return {}


def _template_files(folder: Path) -> dict[str, str]:
    default = folder / "chat_template.jinja"
    paths = {"default": default} if default.exists() else {}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    templates = {}
    for name, path in paths.items():
        with reading(path):
            templates[name] = path.read_text(encoding="utf-8-sig")
    return templates
