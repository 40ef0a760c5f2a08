# Makes families.json: data, and its fits by glm, MASS::glm.nb and statmod's tweedie.
# Run it in this directory.
library(MASS)
library(sandwich)
library(statmod)
set.seed(5)
n <- 80
d <- data.frame(a = round(runif(n, -1, 1), 2), b = round(runif(n, 5, 7), 1))
d$w <- sample(1:6, n, replace = TRUE)
d$offset <- round(runif(n, 0, 0.05), 3)
mean <- exp(0.3 + 0.4 * d$a + 0.2 * d$b)
d$positive <- signif(rinvgauss(n, mean, dispersion = 0.05), 3)
d$count <- rnegbin(n, mean, 2.5)
d$claim <- round(rgamma(n, shape = 2 * rpois(n, sqrt(mean)), scale = sqrt(mean) / 2), 2)
d$successes <- rbinom(n, d$w, mean / 12)
d$fraction <- d$successes / d$w

describe <- function(name, link, y, family, parameters = list()) {
  formula <- reformulate(c("a", "b", "offset(offset)"), y)
  # Fisher scoring converges linearly, and glm's covariance is that of the step before the last.
  control <- glm.control(1e-14, 200)
  start <- c(make.link(link)$linkfun(mean(d[[y]])), 0, 0)
  is_estimated <- is.null(family)
  for (restart in 1:30) {
    fit <- if (is_estimated) {
      arguments <- list(formula, d, d$w, start = start, control = glm.control(1e-12, 200))
      do.call(glm.nb, c(arguments, link = link))
    } else {
      do.call(glm, list(formula, family, d, d$w, start = start, control = control))
    }
    start <- coef(fit)
  }
  report <- if (name == "negative_binomial") summary(fit, dispersion = 1) else summary(fit)
  if (is_estimated) family <- negative.binomial(fit$theta, link)
  null_fit <- do.call(glm, list(
    update(formula, ~ offset(offset)), family, d, d$w,
    start = make.link(link)$linkfun(mean(d[[y]])), control = control
  ))
  list(
    parameters = c(list(family = name, link = link), parameters), y = y,
    table = unname(coef(report)), deviance = deviance(fit), null_deviance = deviance(null_fit),
    dispersion = report$dispersion, aic = fit$aic, theta = fit$theta, theta_stderr = fit$SE.theta,
    hc3 = vcovHC(fit, "HC3"), leverage = hatvalues(fit)[1:5], fitted = fitted(fit)[1:5]
  )
}

describe_links <- function(name, y, create, links = c("log", "identity", "inverse", "sqrt")) {
  lapply(links, function(link) describe(name, link, y, create(make.link(link))))
}

describe_power <- function(power, y, link_power = 0, link = "log") {
  describe("tweedie", link, y, tweedie(power, link_power), list(power = power))
}

fits <- c(
  describe_links("gaussian", "count", gaussian, c("log", "inverse", "sqrt")),
  describe_links("poisson", "count", poisson, c("identity", "inverse", "sqrt")),
  describe_links("quasipoisson", "claim", quasipoisson, "log"),
  describe_links("gamma", "positive", Gamma),
  describe_links("inverse_gaussian", "positive", inverse.gaussian),
  describe_links("binomial", "fraction", binomial, c("probit", "cloglog", "log", "identity")),
  describe_links("quasibinomial", "fraction", quasibinomial, c("logit", "probit")),
  describe_links("negative_binomial", "count", function(link) NULL, c("log", "identity", "sqrt")),
  list(
    describe("negative_binomial", "log", "count", negative.binomial(4), list(theta = 4)),
    describe_power(1.5, "claim"), describe_power(1.1, "claim"), describe_power(2.5, "positive"),
    describe_power(1.5, "claim", 0.5, "sqrt"), describe_power(1, "claim")
  )
)
jsonlite::write_json(
  list(data = d[names(d) != "fraction"], fits = fits), "families.json",
  digits = I(11), auto_unbox = TRUE, dataframe = "columns", null = "null", na = "null"
)
