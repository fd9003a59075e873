"""From a name to a target, a drafter and a tokenizer."""
