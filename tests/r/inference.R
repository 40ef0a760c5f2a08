# Makes inference.json: data, and what R's lm and sandwich say of it. Run it in this folder.
library(sandwich)
set.seed(1)
n <- 40
d <- data.frame(a = round(rnorm(n), 2), b = round(runif(n, 50, 90), 1), c = round(rexp(n), 2))
d$group <- sample(c("p", "q", "r"), n, replace = TRUE)
d$y <- round(1 + d$a - 0.1 * d$b + (d$group == "q") + rnorm(n) * (0.5 + d$c), 2)
d$w <- round(runif(n, 0.2, 3), 1)
d$cluster <- sample(letters[1:9], n, replace = TRUE)
new <- 1:5

describe <- function(fit) {
  s <- summary(fit)
  robust <- sapply(c("HC0", "HC1", "HC2", "HC3"), function(t) vcovHC(fit, t), simplify = FALSE)
  w <- if (is.null(weights(fit))) 1 else d$w[new]
  interval <- function(kind) predict(fit, d[new, ], interval = kind, level = 0.9, weights = w)[, -1]
  list(
    table = unname(coef(s)), confint = confint(fit, level = 0.9), sigma = s$sigma,
    r2 = s$r.squared, adjusted_r2 = s$adj.r.squared, f = unname(s$fstatistic),
    loglik = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit),
    cov = c(list(classical = vcov(fit), cluster = vcovCL(fit, d$cluster, "HC1")), robust),
    prediction = unname(interval("prediction")), confidence = unname(interval("confidence")),
    leverage = hatvalues(fit), standardized_residuals = rstandard(fit),
    studentized_residuals = rstudent(fit), cooks_distance = cooks.distance(fit)
  )
}

fits <- list(
  plain = lm(y ~ a + b + c, d),
  weighted = lm(y ~ a + b + c, d, weights = w),
  no_intercept = lm(y ~ 0 + a + b + c, d, weights = w),
  factor = lm(y ~ a + group + b + c, d, weights = w)
)
expected <- c(list(data = d), lapply(fits, describe))
jsonlite::write_json(expected, "inference.json", digits = I(13), auto_unbox = TRUE, dataframe = "columns")
