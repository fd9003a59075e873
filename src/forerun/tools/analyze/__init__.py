"""Which drafter to take, and what it will gain."""
