# Writes loess.json: run `Rscript loess.R` in this folder.
set.seed(1)
n <- 80
X <- round(cbind(rlnorm(n, 0, 0.6), runif(n, 0, 100), rnorm(n)), 4)
y <- round(sin(2 * X[, 1]) + (X[, 2] / 100)^2 + 0.3 * X[, 3] + 0.2 * rt(n, 3), 4)
w <- round(runif(n, 0.3, 3), 2)
queries <- rbind(c(0.5, 10, 0), c(1, 50, 1), c(2, 80, -1), c(5, 110, 3))

fit_loess <- function(p, span, degree, weighted = FALSE, robust = FALSE, normalize = TRUE) {
  x <- X[, 1:p, drop = FALSE]
  model <- loess(
    y ~ x, weights = if (weighted) w else rep(1, n), span = span, degree = degree,
    normalize = normalize, family = if (robust) "symmetric" else "gaussian",
    control = loess.control(surface = "direct", statistics = "exact")
  )
  at <- queries[, 1:p, drop = FALSE]
  band <- predict(model, at, se = TRUE)
  list(
    p = p, weighted = weighted,
    settings = list(
      span = span, degree = degree, robust_iter = if (robust) 3 else 0, normalize = normalize
    ),
    fitted = unname(fitted(model)), trace = model$trace.hat, enp = model$enp,
    residual_df = model$one.delta, scale = model$s,
    # With se = TRUE, R leaves the prior weights out of a robust model's predictions.
    predicted = unname(predict(model, at)), se = unname(band$se.fit), df = band$df
  )
}

fit_lowess <- function(frac, iterations) {
  sorted <- lowess(X[, 1], y, f = frac, iter = iterations, delta = 0)$y
  list(frac = frac, iterations = iterations, fitted = sorted[rank(X[, 1], ties.method = "first")])
}

jsonlite::write_json(
  list(
    version = R.version.string, X = X, y = y, w = w, queries = queries,
    loess = list(
      fit_loess(1, 0.75, 2), fit_loess(1, 0.3, 1), fit_loess(1, 0.3, 0), fit_loess(1, 2, 2),
      fit_loess(1, 0.5, 2, weighted = TRUE), fit_loess(1, 0.5, 2, robust = TRUE),
      fit_loess(1, 0.5, 1, weighted = TRUE, robust = TRUE),
      fit_loess(2, 0.5, 2), fit_loess(2, 0.5, 1, normalize = FALSE), fit_loess(2, 1.5, 2),
      fit_loess(2, 0.75, 2, robust = TRUE), fit_loess(3, 0.6, 2, weighted = TRUE)
    ),
    lowess = list(fit_lowess(2 / 3, 3), fit_lowess(0.2, 0), fit_lowess(0.3, 2), fit_lowess(1, 1))
  ),
  "loess.json", digits = NA, auto_unbox = TRUE
)
