"""Every form of prompt, checked and turned into token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from forerun.errors import ForerunError
from forerun.text.conversation import render
from forerun.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]

_WAY_OUT = "Pass a string, a list of messages or a list of token ids."


def encode_prompt(
    tokenizer: Tokenizer, prompt: Prompt | None, *, raw: bool, template_variables: Mapping[str, object]
) -> list[int]:
    """At least one token id. The caller checks their range and their number against the model."""
    ids = _encode(tokenizer, prompt, raw, template_variables)
    if not ids:
        raise ForerunError("The prompt encodes to no tokens. Pass text that the model's tokenizer keeps.")
    return ids


def is_chat(tokenizer: Tokenizer, prompt: Any, *, raw: bool) -> bool:
    """Whether a prompt that `encode_prompt` has taken went through the chat template."""
    return not raw and tokenizer.chat_template is not None and isinstance(prompt[0], str | Mapping)


def _encode(tokenizer: Tokenizer, prompt: object, raw: bool, variables: Mapping[str, object]) -> list[int]:
    if isinstance(prompt, np.ndarray):
        if prompt.ndim != 1 or prompt.dtype.kind not in "iu":
            raise ForerunError(
                f"The prompt is an array of {prompt.dtype} with shape {prompt.shape}. "
                "Pass token ids as one row of integers."
            )
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray | memoryview):
        raise ForerunError(f"The prompt has type {type(prompt).__name__}. {_WAY_OUT}")
    if not prompt:
        raise ForerunError("The prompt is empty. Pass some text, a message or a token id.")

    if isinstance(prompt, str):
        if raw or tokenizer.chat_template is None:
            return tokenizer.encode(prompt, add_special_tokens=True)
        return _encode(tokenizer, [{"role": "user", "content": prompt}], raw, variables)
    if all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in prompt):
        return [int(item) for item in prompt]
    if not all(isinstance(item, Mapping) for item in prompt):
        types = " and ".join(sorted({type(item).__name__ for item in prompt}))
        raise ForerunError(f"The prompt is a list of {types}. {_WAY_OUT}")

    if raw:
        raise ForerunError(
            "raw=True skips the chat template, which messages need. Drop it, or pass a string."
        )
    if tokenizer.chat_template is None:
        raise ForerunError("The model has no chat template for messages. Pass a string, or use a chat model.")
    messages = [_checked(message, f"messages[{index}]") for index, message in enumerate(prompt)]
    # The template writes the special tokens itself.
    return tokenizer.encode(render(tokenizer.chat_template, messages, variables), add_special_tokens=False)


def _checked(message: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    role = message.get("role")
    if not isinstance(role, str) or not role:
        raise ForerunError(f"{name} has no role. Set 'role' to a string such as 'user' or 'assistant'.")
    match message.get("content"):
        case str():
            return message
        case None if role == "assistant":
            return {**message, "content": ""}
        case [*parts]:
            return {**message, "content": "".join(_text(part, name) for part in parts)}
    raise ForerunError(f"{name} has no text. Set 'content' to a string or a list of text parts.")


def _text(part: object, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ForerunError(
        f"{name} has a part that is not text. Write each as {{'type': 'text', 'text': '...'}}."
    )
