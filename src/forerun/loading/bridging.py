"""Whether a draft model can serve a target, and how tokens pass between the two."""

from forerun.drafting.bridge import Bridge, SameTokens, ThroughText
from forerun.errors import ForerunError
from forerun.loaded import Draft, Started
from forerun.models.digest import digest
from forerun.text.tokenizer.scored_merges import SPACE


def bridged(target: Started, drafter: Started) -> Draft:
    ours, theirs = target.engine.traits, drafter.engine.traits
    if theirs.draft_shapes == "none":
        raise ForerunError(f"{drafter.name} cannot roll back a rejected draft token; use another drafter.")
    if theirs.encoder == "audio" != ours.encoder:
        raise ForerunError(f"The drafter {drafter.name} takes audio, and {target.name} text; use another.")
    bridge: Bridge
    if ours.encoder == theirs.encoder and _same_tokens(target, drafter):
        bridge, how = SameTokens(target.engine.vocab_size, drafter.engine.vocab_size), ""
    elif target.tokenizer.vocabulary() and drafter.tokenizer.vocabulary():
        start = drafter.decoder_start if theirs.encoder == "text" else []
        sizes = target.engine.vocab_size, drafter.engine.vocab_size
        bridge = ThroughText(target.tokenizer, sizes[0], drafter.tokenizer, sizes[1], start)
        how = " (through text)"
    else:
        raise ForerunError(
            f"{drafter.name} can draft for {target.name} only through text; give both a tokenizer."
        )
    identify_model, tokenizer = drafter.identify, drafter.tokenizer if how else None

    def identify() -> str:
        return digest(identify_model(), tokenizer and tokenizer.definition())

    name = f"{drafter.name}{how} and lookup"
    return Draft(name, drafter.engine, bridge, drafter.handovers, identify=identify)


def _same_tokens(target: Started, drafter: Started) -> bool:
    ours, theirs = target.tokenizer.vocabulary(), drafter.tokenizer.vocabulary()
    if ours == theirs:  # the usual case, and the rest takes a tenth of a second
        return True
    # Either may have added tokens of its own past the other's last. One with no tokenizer is taken on trust.
    shared = min(max(ours.values(), default=-1), max(theirs.values(), default=-1))
    # llama.cpp's converter writes the runs of spaces that a vocabulary adds as real spaces.
    one, other = (
        {(text.replace(SPACE, " "), index) for text, index in mine.items() - rest.items() if index <= shared}
        for mine, rest in ((ours, theirs), (theirs, ours))
    )
    return one == other
