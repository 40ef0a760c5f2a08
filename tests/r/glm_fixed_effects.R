# Writes glm_fixed_effects.json: Rscript glm_fixed_effects.R, with fixest 0.14 or later.
library(fixest)
set.seed(1)
d <- expand.grid(year = 1:8, worker = 1:45)
d <- d[runif(nrow(d)) < 0.8 & !(d$worker > 42 & d$year != 3), ]
n <- nrow(d)
d$firm <- sample(6, n, TRUE)
d$x1 <- round(rnorm(n) + d$firm / 5, 3)
d$x2 <- round(rnorm(n) + d$year / 3, 3)
d$w <- round(runif(n, 0.5, 3), 2)
d$o <- round(runif(n), 2)
eta <- d$x1 / 2 - d$x2 / 3 + 1.5 * sin(d$worker) + d$firm / 10 - 0.5
d$count <- rnbinom(n, 2, mu = exp(eta + d$o))
d$event <- as.integer(rlogis(n) < eta)
d$cost <- round(rgamma(n, 3) * exp(eta) + 0.001, 3)

covariances <- list(
  classical = "iid", HC1 = "hetero", worker = ~worker, `worker+year` = ~ worker + year,
  `newey-west` = NW(2) ~ worker + year, `driscoll-kraay` = DK(2) ~ year
)
cases <- list(
  list("count", "poisson", "log", poisson()),
  list("count", "quasipoisson", "log", quasipoisson()),
  list("event", "binomial", "logit", binomial()),
  list("event", "binomial", "probit", binomial("probit")),
  list("cost", "gamma", "log", Gamma("log"))
)
fits <- list()
for (case in cases) for (weighted in c(FALSE, TRUE)) {
  term <- if (weighted) "firm + worker + year" else "worker"
  formula <- paste(case[[1]], "~ x1 + x2 + offset(o) |", term)
  fit <- suppressWarnings(feglm(
    as.formula(formula), d, case[[4]], weights = if (weighted) ~w, fixef.tol = 1e-11,
    glm.tol = 3e-13, glm.iter = 200, notes = FALSE
  ))
  is_definite <- function(v) min(eigen(vcov(fit, v, vcov_fix = FALSE))$values) > 0
  fits[[length(fits) + 1]] <- list(
    formula = formula, family = case[[2]], link = case[[3]], weighted = weighted,
    coef = unname(coef(fit)), n = nobs(fit), deviance = deviance(fit),
    stderr = lapply(Filter(is_definite, covariances), function(v) unname(se(fit, vcov = v)))
  )
}
fit <- fenegbin(count ~ x1 + x2 + offset(o) | worker + firm, d, notes = FALSE, fixef.tol = 1e-10)
negative_binomial <- list(
  coef = unname(coef(fit))[1:2], theta = unname(fit$theta), loglik = fit$loglik, n = nobs(fit)
)
jsonlite::write_json(
  list(data = as.list(d), fits = fits, negative_binomial = negative_binomial),
  "glm_fixed_effects.json", digits = 12, auto_unbox = TRUE
)
