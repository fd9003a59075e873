"""A call's `choices` as tokens."""

from collections.abc import Mapping, Sequence

from forerun.errors import ForerunError
from forerun.text.chat.prompt import encode_continuation
from forerun.text.tokenizer.tokenizer import Tokenizer

MAX_CHOICE_TOKENS = 128  # since one pass holds the logits of a whole choice


def spellings(
    tokenizer: Tokenizer,
    vocab_size: int,
    choices: Sequence[str],
    before: Sequence[int],
    is_chat: bool,
    starts_turn: bool,
    most: int,
) -> Mapping[tuple[int, ...], int]:
    """Each choice's index by its tokens, as `score` spells it with and without a leading space.

    `before` is the prompt's last two tokens, and `most` the room for a choice's.
    """
    variables, hidden = {"continue_final_message": not starts_turn}, tokenizer.special_token_ids

    def spelled(text: str) -> tuple[int, ...]:
        ids = encode_continuation(tokenizer, before, text, is_chat=is_chat, template_variables=variables)
        # A special token here is most likely the one for an unknown character.
        return tuple(ids) if all(token < vocab_size and token not in hidden for token in ids) else ()

    paths = [[spelled(each), spelled(each if each[0].isspace() else f" {each}")] for each in choices]
    found: dict[tuple[int, ...], int] = {}
    for way in (0, 1):  # No choice loses its own tokens to another's second spelling.
        for index, both in enumerate(paths):
            if 0 < len(both[way]) <= most:
                found.setdefault(both[way], index)
    for index in sorted({*range(len(choices))} - {*found.values()}):
        name, shortest = f"{choices[index]!r:.60}", min(filter(None, map(len, paths[index])), default=0)
        if not shortest:
            raise ForerunError(f"The model has no plain tokens for the choice {name}; reword it.")
        if shortest <= most:
            raise ForerunError(f"The model's tokens for the choice {name} are another's too; drop one.")
        raise ForerunError(
            f"The choice {name} has {shortest} tokens, and there is room for {most}; shorten it"
            f"{', or raise max_tokens' * (shortest <= MAX_CHOICE_TOKENS)}."
        )
    return found
