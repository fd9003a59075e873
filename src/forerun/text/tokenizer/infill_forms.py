"""How each family of code models spells a prompt for filling in the middle."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class InfillForm:
    """The markers before the prefix, the suffix and the middle."""

    prefix: str
    suffix: str
    middle: str | None
    ends: Sequence[str] = ()  # of the middle, where a checkpoint may not declare them
    suffix_first: bool = False

    @property
    def markers(self) -> list[str]:
        return [each for each in (self.prefix, self.suffix, self.middle) if each is not None]


_FILE_ENDS = ("<|file_sep|>", "<|repo_name|>", "<|fim_pad|>", "<|file_separator|>")
_END = "<|endoftext|>"

INFILL_FORMS = (
    # Qwen since 2.5, CodeGemma, Granite 4
    InfillForm(
        "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", (_END, "<|end_of_text|>", "<eos>", *_FILE_ENDS)
    ),
    # StarCoder, Granite Code, Stable Code, CodeQwen1.5
    InfillForm(
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", (_END, "<fim_pad>", "<file_sep>", "<repo_name>")
    ),
    InfillForm("<fim-prefix>", "<fim-suffix>", "<fim-middle>", (_END, "<fim-pad>")),  # SantaCoder
    InfillForm("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),  # Code Llama
    InfillForm("<PRE>", "<SUF>", "<MID>", ("<EOT>",)),
    InfillForm("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<｜end▁of▁sentence｜>",)),  # noqa: RUF001
    InfillForm("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", (_END,)),  # GLM-4.5
    InfillForm("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1's coder
    InfillForm("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    # Codestral, which has a [MIDDLE] and skips it
    InfillForm("[PREFIX]", "[SUFFIX]", None, suffix_first=True),
)
