"""Newton's method (iteratively reweighted least squares) for any smooth loss."""
