# Makes multinomial.json: data, and its fits by nnet and glmnet. Run it in this directory.
library(nnet)
library(glmnet)
set.seed(3)
n <- 120
d <- data.frame(a = round(rnorm(n), 2), b = round(runif(n, 5, 9), 1), c = round(rexp(n), 2))
d$g <- sample(c("u", "v", "w"), n, replace = TRUE)
d$w <- sample(1:4, n, replace = TRUE)
eta <- cbind(0, d$a, 0.4 * (d$b - 7) - d$a, 0.5 * d$c - (d$g == "v"))
d$y <- c("p", "q", "r", "s")[max.col(eta - log(-log(matrix(runif(4 * n), n))))]
d$y3 <- ifelse(d$y == "s", "p", d$y)

fit_multinom <- function(formula, ...) {
  arguments <- list(formula, d, reltol = 1e-16, maxit = 5000, trace = FALSE, Hess = TRUE, ...)
  do.call(multinom, arguments)
}

summarize_fit <- function(fit) {
  list(
    coef = unname(coef(fit)), stderr = unname(summary(fit)$standard.errors), cov = unname(vcov(fit)),
    deviance = deviance(fit), aic = AIC(fit), fitted = unname(fitted(fit)[1:5, ])
  )
}

fit_penalized <- function(response, l1_ratio, standardize) {
  alphas <- c(0.05, 0.01, 0.001)
  fit <- glmnet(
    as.matrix(d[1:3]), d[[response]], "multinomial", d$w,
    alpha = l1_ratio, lambda = alphas, standardize = standardize, thresh = 1e-24, maxit = 1e7
  )
  list(
    response = response, alphas = alphas,
    coefs = lapply(seq_along(alphas), function(i) unname(t(sapply(coef(fit), function(x) x[, i])))),
    parameters = list(l1_ratio = l1_ratio, standardize = standardize)
  )
}

full <- fit_multinom(y ~ a + b + c + g)
expected <- list(
  data = d,
  full = summarize_fit(full),
  weighted = summarize_fit(fit_multinom(y ~ a + b + c + g, weights = d$w)),
  no_intercept = summarize_fit(fit_multinom(y3 ~ 0 + a + c)),
  likelihood_ratio = unname(unlist(anova(fit_multinom(y ~ a + b), full)[2, 5:7])),
  penalized = list(
    fit_penalized("y", 0, FALSE), fit_penalized("y", 0.5, TRUE), fit_penalized("y", 1, FALSE),
    fit_penalized("y3", 1, TRUE)
  )
)
jsonlite::write_json(expected, "multinomial.json", digits = I(12), dataframe = "columns", auto_unbox = TRUE)
