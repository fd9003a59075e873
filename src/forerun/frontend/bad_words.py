"""`bad_words`, from text to the tokens that are banned."""

from forerun.settings.call import Options
from forerun.text.tokenizer.pieces import encode_pieces
from forerun.text.tokenizer.tokenizer import Tokenizer


def without_bad_words(options: Options, tokenizer: Tokenizer, vocab_size: int) -> Options:
    """A word has other tokens at the start of a line than after a space, and both are banned."""
    if not options.bad_words:
        return options
    bare = [word.lstrip(" ") or word for word in options.bad_words]
    spelled = (encode_pieces(tokenizer, [space + word]) for word in bare for space in ("", " "))
    words = [ids for ids in spelled if ids and max(ids) < vocab_size]
    return options.banning(
        bad_words_ids=[ids for ids in words if len(ids) > 1],
        # Unlike bad_words_ids, this can ban an end token.
        suppress_tokens=[ids[0] for ids in words if len(ids) == 1],
    )
