"""Everything that `setup` resolves and checks, once."""
