"""A call whose arguments are plain JSON, and so can be passed on as they come."""

import json

import regex

STRING = r'"(?:[^"\\]|\\.)*"'
# What a call's object may hold beside the name and the arguments.
LABEL = r"(?:\w+_)?id|type"
_LABELS = rf'(?:\s*,\s*"(?:{LABEL})"\s*:\s*(?:{STRING}|\w+))*'
TAIL = regex.compile(rf"{_LABELS}\s*\}}")


def head(keys: tuple[str, ...], *, listed: bool, first: bool) -> regex.Pattern[str] | None:
    """Matches up to a call's arguments, from the marker or else from the end of the arguments before."""
    if not keys:
        return regex.compile(r"\s*(?=\{)") if first else None
    lead = r"\s*\[" * listed if first else rf"{TAIL.pattern}\s*[,;]?"
    return regex.compile(
        rf'{lead}\s*\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
        rf'"{keys[0]}"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"{keys[1]}"\s*:\s*(?=\{{)'
    )


class Arguments:
    """Finds where a JSON object ends, or where the model leaves it for a tag."""

    def __init__(self) -> None:
        self.over = False
        self.depth = 0
        self._quoted = self._escaped = False

    def take(self, text: str) -> tuple[str, int]:
        """The part of `text` that belongs to it, with control characters escaped, and that part's length."""
        taken = []
        for letter in text:
            if self._quoted:
                self._quoted = self._escaped or letter != '"'
                letter = json.dumps(letter)[1:-1] if letter < " " and not self._escaped else letter
                self._escaped = letter == "\\" and not self._escaped
            elif letter == "<":
                self.over = True
                break
            else:
                self._quoted = letter == '"'
                self.depth += (letter == "{") - (letter == "}")
            taken.append(letter)
            if not self.depth:
                self.over = True
                break
        return "".join(taken), len(taken)


def goes_on(rest: str) -> bool:
    """Whether the text after a call's end is more of its arguments, which a stray brace has cut off."""
    return bool(regex.match(r'[\s}\]]*,?\s*"', rest)) or rest.count("}") > rest.count("{")
