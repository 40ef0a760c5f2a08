# Writes marginal_effects.json: average marginal effects from predict(), by finite differences.
library(splines)
set.seed(1)
n <- 150
d <- data.frame(
  a = round(runif(n, 1, 5), 3), b = round(rnorm(n), 3), c = round(runif(n), 3),
  g = sample(c("p", "q", "r"), n, TRUE), flag = runif(n) < 0.4, years = round(runif(n, 1, 3), 2),
  w = sample(1:4, n, TRUE), unit = rep(1:30, 5)
)
eta <- with(d, 0.5 * log(a) + 0.4 * b * (g == "q") - c^2 + 0.5 * flag)
d$y <- round(eta + rnorm(n), 3)
d$count <- rpois(n, d$years * exp(eta))
d$event <- rbinom(n, 1, plogis(eta))
d$size <- round(rgamma(n, 3, 3 / exp(eta)), 4)

compute_effects <- function(model) {
  predict_mean <- function(name, value) {
    d[[name]] <- value
    weighted.mean(suppressWarnings(predict(model, d, type = "response")), d$w)
  }
  differentiate <- function(name, h = 1e-3) {
    means <- sapply(c(-2, -1, 1, 2) * h, function(step) predict_mean(name, d[[name]] + step))
    sum(c(1, -8, 8, -1) * means) / (12 * h)
  }
  c(
    sapply(c("a", "b", "c"), differentiate),
    "g[q]" = predict_mean("g", "q") - predict_mean("g", "p"),
    "g[r]" = predict_mean("g", "r") - predict_mean("g", "p"),
    "flag[True]" = predict_mean("flag", TRUE) - predict_mean("flag", FALSE)
  )
}

describe <- function(family, formula, r_family) {
  model <- glm(as.formula(formula), r_family, d, weights = w, epsilon = 1e-14, maxit = 100)
  jacobian <- sapply(seq_along(coef(model)), function(j) {
    shift <- function(step) {
      model$coefficients[j] <- model$coefficients[j] + step
      compute_effects(model)
    }
    (shift(1e-4) - shift(-1e-4)) / 2e-4
  })
  compute_stderr <- function(covariance) sqrt(rowSums(jacobian %*% covariance * jacobian))
  effects <- compute_effects(model)
  list(
    family = family, formula = formula, names = names(effects), effect = effects,
    classical = compute_stderr(vcov(model)),
    HC0 = compute_stderr(sandwich::vcovHC(model, "HC0"))
  )
}

cases <- list(
  describe("gaussian", "y ~ log(a) + b * g + poly(c, 3) + flag * a", gaussian()),
  describe("poisson", "count ~ a + I(a^2) + b:g + sqrt(c + 1) * flag + offset(log(years))", poisson()),
  describe("poisson", "count ~ a + b + c + g + flag + offset(log(a))", poisson()),
  describe("binomial", "event ~ I(b / a) + ns(c, df = 3) + g * flag", binomial()),
  describe("gamma", "size ~ poly(a, 2) * scale(b) + bs(c, df = 5) + g + flag", Gamma("log"))
)
jsonlite::write_json(
  list(data = as.list(d), cases = cases), "marginal_effects.json", digits = 12, auto_unbox = TRUE
)
