"""The posterior distribution of an additive model, and the tests of its terms."""
