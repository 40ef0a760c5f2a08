"""Model formulas: their syntax, the state that they learn, and their designs."""
