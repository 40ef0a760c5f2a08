"""Newton's method for a GLM with absorbed fixed effects."""
