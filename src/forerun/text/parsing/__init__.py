"""A reply's text, split into thinking, the answer and tool calls."""
