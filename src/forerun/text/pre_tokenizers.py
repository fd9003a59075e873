"""How a byte-level vocabulary cuts text into words, by the name that a GGUF file gives.

Where llama.cpp cuts otherwise than the model's tokenizer.json, these follow llama.cpp.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word in the vocabulary is one token, even if no merges lead to it
    adds_bos: bool = False  # unless the file says


# Not `(?i:...)`, which would take the long s for an s.
_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words(letters: str, number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


_LLAMA3 = _words(r"\p{L}", r"\p{N}{1,3}")

# llama.cpp knows the case of ASCII letters only, and takes any other for both.
_UPPER, _LOWER = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)

_FAMILIES = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"): PreTokenizer(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_LLAMA3,)),  # SmolLM3 goes by the first
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_words(r"\p{L}", r"\p{N}"),)),
    ("qwen35",): PreTokenizer((_words(r"\p{L}\p{M}", r"\p{N}"),)),
    ("tekken",): PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
}

PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names}
