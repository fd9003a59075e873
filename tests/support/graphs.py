"""Graphs written by hand."""

from forerun.models import graph as op


def ending_in(buffer, operations, vocab_size, context_length):
    """Its logits are what the buffer holds at the end."""
    return op.Graph([*operations, op.Output(buffer, op.LOGITS)], vocab_size, context_length)
