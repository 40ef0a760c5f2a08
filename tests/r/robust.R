# Makes robust.json: contaminated data, and its fits by MASS::rlm with sandwich's covariances.
# Run it in this directory.
library(MASS)
library(sandwich)
set.seed(3)
n <- 80
d <- data.frame(a = round(rnorm(n), 2), b = round(runif(n, 50, 90), 1), g = sample(letters[1:3], n, TRUE))
d$w <- sample(1:4, n, replace = TRUE)
d$cluster <- sample(1:11, n, replace = TRUE)
d$y <- round(2 + d$a - 0.3 * d$b + (d$g == "b") + rt(n, 3) + 25 * (runif(n) < 0.1), 2)

fit_model <- function(formula, data, loss, threshold) {
  huber <- rlm(formula, data, acc = 1e-13, maxit = 2000, k = if (loss == "huber") threshold else 1.345)
  if (loss == "huber") return(huber)
  rlm(formula, data, acc = 1e-13, maxit = 2000, psi = psi.bisquare, c = threshold, init = coef(huber))
}
describe_fit <- function(formula, loss, threshold, is_weighted = FALSE) {
  data <- if (is_weighted) d[rep(seq_len(n), d$w), ] else d
  fit <- fit_model(as.formula(formula), data, loss, threshold)
  # sandwich's own bread has |psi'|, which is not the derivative where the bisquare descends.
  X <- model.matrix(fit)
  bread <- solve(crossprod(X, X * fit$psi(residuals(fit) / fit$s, deriv = 1)) / nrow(X)) * fit$s
  list(
    formula = formula, loss = loss, threshold = threshold, is_weighted = is_weighted,
    coef = unname(coef(fit)), scale = fit$s, weights = fit$w[!duplicated(data)],
    classical = unname(coef(summary(fit))[, 2]), HC0 = unname(sqrt(diag(sandwich(fit, bread)))),
    cluster = unname(sqrt(diag(sandwich(fit, bread, meatCL(fit, data$cluster, type = "HC0")))))
  )
}
fits <- list(
  describe_fit("y ~ a + b + g", "huber", 1.345), describe_fit("y ~ a + b + g", "bisquare", 4.685),
  describe_fit("y ~ a + b", "huber", 0.5), describe_fit("y ~ a + b", "bisquare", 3),
  describe_fit("y ~ a + b - 1", "huber", 1.345),
  describe_fit("y ~ a + b + g", "huber", 1.345, TRUE),
  describe_fit("y ~ a + b + g", "bisquare", 4.685, TRUE)
)
jsonlite::write_json(
  list(data = d, fits = fits), "robust.json", digits = I(12), auto_unbox = TRUE, dataframe = "columns"
)
