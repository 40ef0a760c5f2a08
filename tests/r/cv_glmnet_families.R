# Writes cv_glmnet_families.json. Run from this folder: Rscript cv_glmnet_families.R
library(glmnet)
glmnet.control(epsnr = 1e-14, mxitnr = 200)
set.seed(1)
n <- 90
x <- round(matrix(rnorm(n * 5), n) %*% chol(0.5^abs(outer(1:5, 1:5, "-"))), 2)
eta <- drop(x %*% c(1, 0, -0.7, 0, 0.3))
x <- sweep(x, 2, c(1, 10, 1, 100, 2), "*")
weights <- round(runif(n, 0.5, 2), 2)
offset <- round(rnorm(n, 0, 0.3), 2)
folds <- sample(rep_len(1:4, n))
lambda <- c(0.2, 0.1, 0.06, 0.04, 0.02, 0.01, 0.003)
targets <- list(
  binomial = rbinom(n, 1, plogis(eta + offset)),
  poisson = rpois(n, exp(eta / 2 + offset)),
  multinomial = max.col(cbind(0, eta, x[, 5] / 2) + matrix(rlogis(n * 3), n)) - 1
)

case <- function(family, l1_ratio, standardize, measure) {
  fit <- cv.glmnet(
    x, targets[[family]], family = family, weights = weights, alpha = l1_ratio, lambda = lambda,
    offset = if (family != "multinomial") offset, foldid = folds, standardize = standardize,
    type.measure = measure, control = list(thresh = 1e-22, maxit = 1e7)
  )
  path <- fit$glmnet.fit
  coefs <- if (family == "multinomial") lapply(path$beta, as.matrix) else as.matrix(path$beta)
  list(
    family = family, l1_ratio = l1_ratio, standardize = standardize, measure = measure,
    mean = unname(fit$cvm), se = unname(fit$cvsd), min = fit$lambda.min, one_se = fit$lambda.1se,
    coefs = unname(coefs), intercepts = unname(path$a0)
  )
}
cases <- list(
  case("binomial", 1, TRUE, "deviance"), case("binomial", 0.3, FALSE, "deviance"),
  case("binomial", 0, TRUE, "deviance"), case("binomial", 1, TRUE, "class"),
  case("poisson", 1, FALSE, "deviance"), case("poisson", 0.5, TRUE, "deviance"),
  case("multinomial", 1, TRUE, "deviance"), case("multinomial", 0.5, FALSE, "deviance")
)
jsonlite::write_json(
  list(
    x = x, targets = targets, weights = weights, offset = offset, folds = folds, lambda = lambda,
    cases = cases
  ),
  "cv_glmnet_families.json", digits = 10, auto_unbox = TRUE
)
