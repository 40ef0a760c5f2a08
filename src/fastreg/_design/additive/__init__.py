"""The basis of an additive model, which is evaluated as rows are read."""
