"""M-estimation: robust regression with a scale that is estimated from the residuals."""
