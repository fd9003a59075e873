"""The cuda engine, whose logits are the same bits however a row is run."""
