# Writes cv_glmnet.json. Run from this folder: Rscript cv_glmnet.R
library(glmnet)
set.seed(1)
n <- 43
x <- round(matrix(rnorm(n * 6), n) %*% chol(0.6^abs(outer(1:6, 1:6, "-"))), 2)
y <- round(drop(x %*% c(2, 0, -1, 0, 0, 0.5)) + 3 + rnorm(n), 2)
x <- sweep(x, 2, c(1, 10, 1, 100, 2, 1), "*")
weights <- round(runif(n, 0.5, 2), 2)
folds <- sample(rep_len(1:5, n))
lambda <- c(2, 1, 0.6, 0.4, 0.25, 0.15, 0.08, 0.04, 0.01)

case <- function(standardize, weighted) {
  fit <- cv.glmnet(
    x, y, weights = if (weighted) weights, lambda = lambda, foldid = folds,
    standardize = standardize, thresh = 1e-20
  )
  list(
    standardize = standardize, weighted = weighted, mean = unname(fit$cvm), se = unname(fit$cvsd),
    min = fit$lambda.min, one_se = fit$lambda.1se, coef = as.numeric(coef(fit, s = "lambda.1se"))
  )
}
cases <- Map(case, c(TRUE, TRUE, FALSE, FALSE), c(TRUE, FALSE, TRUE, FALSE))
jsonlite::write_json(
  list(x = x, y = y, weights = weights, folds = folds, lambda = lambda, cases = cases),
  "cv_glmnet.json", digits = 12, auto_unbox = TRUE
)
