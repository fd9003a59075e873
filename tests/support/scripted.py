"""A tiny checkpoint that says what it is told to: each token's successor is all that it knows."""

import json

import numpy as np
from support import tiny
from tokenizers import AddedToken, Tokenizer

THOUGHT = ["<think>", "\nThe user asks", " about the sky.\n", "</think>"]
ANSWER = ["\n\nLet me", " look it up."]
CALL = ["<tool_call>", '\n{"name": "weather", "arguments": {"city": ', '"Par', 'is"}}\n', "</tool_call>"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def save(folder, script=(*THOUGHT, *ANSWER, *CALL), *, special=(), **tokenizer_config):
    """Its reply is `script`, whose strings become one token each, and then the end token.

    A prompt that ends in one of them, as `chat_template_kwargs={"opening": ...}` makes it, skips ahead.
    Those in `special` are special tokens. Other keywords go into tokenizer_config.json.
    """
    assert len(set(script)) == len(script), "each token has one successor"
    assert min(map(len, script)) > 1, "a single byte is a token already"
    ids = range(tiny.END + 1, tiny.END + 1 + len(script))
    width = len(script) + 1

    def bigrams(tensors):
        for tensor in tensors.values():
            tensor[:] = 0
        tensors["model.norm.weight"][:] = 1
        # Feature 0 stands for every token outside the script.
        tensors["model.embed_tokens.weight"][:, 0] = 1
        tensors["model.embed_tokens.weight"][ids] = np.eye(width)[1:]
        tensors["lm_head.weight"][[*ids, tiny.END], range(width)] = 30 / width**0.5

    tiny.save(
        folder,
        edit=bigrams,
        generation={"eos_token_id": tiny.END},
        vocab_size=ids.stop + 2,
        hidden_size=width,
        num_hidden_layers=1,
        max_position_embeddings=4096,
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in script:
        tokenizer.add_tokens([AddedToken(text, special=text in special, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": tiny.TEMPLATE} | tokenizer_config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def added_up(pieces, start=None):
    """The reasoning, text and calls that a client makes of a stream, or that `start` holds."""
    calls = list(start.tool_calls) if start else []
    for delta in (delta for piece in pieces for delta in piece.tool_calls):
        if delta["index"] == len(calls):
            function = {"name": delta["function"]["name"], "arguments": ""}
            calls.append({"id": delta["id"], "type": delta["type"], "function": function})
        calls[delta["index"]]["function"]["arguments"] += delta["function"]["arguments"]
    parts = [start] if start else pieces
    return "".join(each.reasoning for each in parts), "".join(each.text for each in parts), calls
