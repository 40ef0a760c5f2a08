# Writes lasso.json, glmnet's fits to made-up data. Run from this folder: Rscript lasso.R
library(glmnet)
set.seed(1)

make <- function(n, p) {
  x <- matrix(rnorm(n * p), n)
  for (j in 2:p) x[, j] <- 0.6 * x[, j - 1] + 0.8 * x[, j]
  y <- drop(2 + x[, 1:4] %*% c(2, -1.5, 0, 1) + rnorm(n))
  x <- sweep(x + 1, 2, 10^(seq_len(p) %% 3 - 1), "*")
  list(x = signif(x, 4), y = round(y, 3), w = round(runif(n, 0.2, 3), 1))
}

fits <- function(data) {
  p <- ncol(data$x)
  factors <- c(0, 2, rep(1, p - 2)) # they sum to p, so glmnet does not rescale them
  fit <- function(...) {
    arguments <- list(data$x, data$y, thresh = 1e-24, maxit = 1e8, ...)
    largest <- do.call(glmnet, c(arguments, nlambda = 5))$lambda[1]
    lambda <- largest * c(0.7, 0.2, 0.03)
    model <- do.call(glmnet, c(arguments, list(lambda = lambda)))
    list(largest = largest, lambda = lambda, intercepts = unname(model$a0),
         coefs = t(unname(as.matrix(model$beta))))
  }
  c(data, list(
    factors = factors,
    plain = fit(standardize = FALSE),
    standardized = fit(),
    weighted = fit(weights = data$w),
    with_factors = fit(penalty.factor = factors),
    positive = fit(lower.limits = 0),
    no_intercept = fit(intercept = FALSE, standardize = FALSE),
    net = fit(alpha = 0.4, weights = data$w)
  ))
}

jsonlite::write_json(
  list(tall = fits(make(40, 8)), wide = fits(make(10, 45))), "lasso.json",
  digits = 12, auto_unbox = TRUE
)
