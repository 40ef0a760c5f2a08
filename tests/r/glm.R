# Makes glm.json: data, and its fits by glm, sandwich and glmnet. Run it in this directory.
library(sandwich)
library(glmnet)
glmnet.control(epsnr = 1e-16, mxitnr = 500)
set.seed(2)
n <- 60
d <- data.frame(a = round(rnorm(n), 2), b = round(runif(n, 5, 9), 1), c = round(rexp(n), 2))
d$w <- sample(1:6, n, replace = TRUE)
d$offset <- round(log(runif(n, 0.5, 3)), 2)
d$cluster <- sample(1:9, n, replace = TRUE)
eta <- 2 + d$a - 0.3 * d$b + d$offset
d$gaussian <- round(eta + rnorm(n), 2)
d$binary <- rbinom(n, 1, plogis(eta))
d$successes <- rbinom(n, d$w, plogis(eta))
d$poisson <- rpois(n, exp(eta))
d$gamma <- signif(rgamma(n, shape = 3, scale = exp(eta) / 3), 3)

summarize_fit <- function(formula, family, ...) {
  # glm's covariance has the weights of the step before the last, so start it at the solution.
  control <- glm.control(1e-14, 100)
  fit <- do.call(glm, list(formula, family, d, control = control, ...))
  for (restart in 1:30) { # Fisher scoring converges only linearly for the Gamma family
    fit <- do.call(glm, list(formula, family, d, control = control, start = coef(fit), ...))
  }
  robust <- sapply(c("HC0", "HC1", "HC2", "HC3"), function(t) vcovHC(fit, t), simplify = FALSE)
  clustered <- vcovCL(fit, d$cluster, if (identical(family, "gaussian")) "HC1" else "HC0")
  link <- predict(fit, se.fit = TRUE)
  list(
    table = unname(coef(summary(fit))), deviance = deviance(fit), null_deviance = fit$null.deviance,
    dispersion = summary(fit)$dispersion, loglik = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit),
    df_resid = df.residual(fit),
    cov = c(list(classical = vcov(fit), cluster = clustered), robust),
    eta = link$fit[1:5], eta_se = link$se.fit[1:5], fitted = fitted(fit)[1:5],
    leverage = hatvalues(fit), standardized_residuals = rstandard(fit),
    studentized_residuals = rstudent(fit), cooks_distance = cooks.distance(fit)
  )
}

fit_penalized <- function(y, family, l1_ratio, standardize = FALSE, positive = FALSE) {
  alphas <- c(0.2, 0.05, 0.002)
  fit <- glmnet(
    as.matrix(d[1:3]), y, if (family == "gamma") Gamma("log") else family, d$w, d$offset,
    alpha = l1_ratio, lambda = alphas, standardize = standardize,
    lower.limits = if (positive) 0 else -Inf, thresh = 1e-20, maxit = 1e7
  )
  list(
    family = family, alphas = alphas, coefs = t(as.matrix(coef(fit))),
    parameters = list(l1_ratio = l1_ratio, standardize = standardize, positive = positive)
  )
}

expected <- list(
  data = d,
  binary = summarize_fit(binary ~ a + b + c, "binomial"),
  fractions = summarize_fit(successes / w ~ a + b + c, "binomial", weights = d$w, offset = d$offset),
  poisson = summarize_fit(poisson ~ a + b + c, "poisson", weights = d$w, offset = d$offset),
  no_intercept = summarize_fit(poisson ~ 0 + a + b + c, "poisson"),
  gaussian = summarize_fit(gaussian ~ a + b + c, "gaussian", weights = d$w, offset = d$offset),
  gamma = summarize_fit(gamma ~ a + b + c, Gamma("log")),
  gamma_weighted = summarize_fit(gamma ~ a + b + c, Gamma("log"), weights = d$w, offset = d$offset),
  gamma_no_intercept = summarize_fit(gamma ~ 0 + a + b + c, Gamma("log")),
  glmnet = c(
    lapply(c(0, 0.5, 1), function(r) fit_penalized(d$binary, "binomial", r)),
    lapply(c(0, 0.5, 1), function(r) fit_penalized(d$poisson, "poisson", r)),
    list(fit_penalized(d$gaussian, "gaussian", 1)),
    lapply(c(0, 0.5), function(r) fit_penalized(d$binary, "binomial", r, standardize = TRUE)),
    lapply(c(0, 1), function(r) fit_penalized(d$poisson, "poisson", r, TRUE, positive = TRUE)),
    lapply(c(0, 0.5, 1), function(r) fit_penalized(d$gamma, "gamma", r))
  )
)
jsonlite::write_json(expected, "glm.json", digits = I(12), auto_unbox = TRUE, dataframe = "columns")
