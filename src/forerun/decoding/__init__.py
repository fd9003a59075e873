"""The decoding loop and its mathematics, over any engine and any drafter."""
