"""From a name to a target, a drafter and a tokenizer. Start reading at `load.load_pairs`."""
