"""`load`, `Model` and `Reply`: picks the parts and wires them."""
