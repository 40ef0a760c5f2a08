# Makes gam.json: simulated and real data, and their fits by mgcv. Run it in this directory.
suppressMessages(library(mgcv))
set.seed(1)
n <- 300
d <- data.frame(
  x = runif(n), z = runif(n), u = rnorm(n), skewed = rlnorm(n, 0, 1.2), hour = runif(n, 0, 24),
  few = sample(1:5, n, TRUE), w = runif(n, 0.5, 2), exposure = runif(n, 1, 3)
)
d <- round(d, 3)
d$g <- factor(sample(c("a", "b", "c"), n, TRUE))
d$shop <- factor(sample(sprintf("s%02d", 1:15), n, TRUE))
f <- with(d, sin(6 * x) + 2 * (z - 0.5)^2 + 0.3 * u)
noise <- function() rnorm(n, 0, 0.4)
d$y <- f + noise()
d$y_by <- with(d, sin(6 * x) * (g == "a") + x * (g == "b") + as.integer(g) + u * z^2) + noise()
d$y_te <- with(d, sin(4 * x * z) + rnorm(15)[shop] / 2 + cos(hour * pi / 12)) + noise()
d$y_skewed <- with(d, log1p(skewed) + (few - 3)^2 / 4) + noise()
d$binary <- rbinom(n, 1, plogis(1.5 * f))
d$count <- rpois(n, d$exposure * exp(f))
d$dispersed <- rnbinom(n, mu = exp(1 + f), size = 3)
d$positive <- rgamma(n, 5, 5 / exp(f / 2))
d$claims <- rTweedie(exp(f), 1.5, 0.8)
numeric <- sapply(d, is.numeric)
d[numeric] <- round(d[numeric], 3)
tables <- list(
  simulated = d, mcycle = MASS::mcycle,
  airquality = na.omit(airquality[c("Ozone", "Solar.R", "Wind", "Temp")])
)

fit <- function(formula, family = gaussian(), table = "simulated", weighted = FALSE) {
  data <- tables[[table]]
  data$prior <- if (weighted) data$w else 1
  m <- suppressWarnings(gam(formula, family, data, prior, method = "REML",
    control = list(newton = list(conv.tol = 1e-10))))
  rows <- round(seq(1, nrow(data), length = 30))
  p <- predict(m, data[rows, ], se.fit = TRUE)
  terms <- predict(m, data[rows[1:5], ], type = "terms", se.fit = TRUE)
  s <- summary(m)
  list(
    rows = rows - 1, eta = as.vector(p$fit), stderr = as.vector(p$se.fit), edf = I(s$edf),
    pvalues = I(s$s.pv), coef = I(unname(s$p.coeff)), coef_stderr = I(unname(s$p.table[, 2])),
    terms = unname(terms$fit), term_stderr = unname(terms$se.fit), dispersion = m$sig2,
    deviance = deviance(m), null_deviance = m$null.deviance, aic = m$aic,
    theta = if (is.null(m$family$getTheta)) NA else m$family$getTheta(TRUE)
  )
}
ps <- function(response) as.formula(paste(response, "~ s(x, bs='ps') + s(z, bs='ps') + u"))
fits <- list(
  plain = fit(ps("y")),
  weighted = fit(y ~ s(x, bs = "ps", k = 20) + s(z, bs = "ps") + g * u, weighted = TRUE),
  line_and_null = fit(y ~ s(x, bs = "ps") + s(u, bs = "ps") + s(hour, bs = "ps")),
  by = fit(y_by ~ g + s(x, bs = "ps", by = g) + s(z, bs = "ps", by = u)),
  tensor = fit(y_te ~ te(x, z, bs = "ps") + s(hour, bs = "cp") + s(shop, bs = "re")),
  cyclic_tensor = fit(y_te ~ te(x, hour, bs = c("ps", "cp"), k = c(5, 6))),
  three_margins = fit(y ~ te(x, z, u, bs = "ps", k = 4)),
  random_slope = fit(y_te ~ s(x, bs = "ps") + s(shop, bs = "re", by = z)),
  skewed = fit(y_skewed ~ s(skewed, bs = "ps", k = 20) + s(few, bs = "ps")),
  mcycle = fit(accel ~ s(times, bs = "ps", k = 25), table = "mcycle"),
  airquality = fit(log(Ozone) ~ s(Solar.R, bs = "ps") + te(Wind, Temp, bs = "ps"),
    table = "airquality"),
  binomial = fit(ps("binary"), binomial()),
  probit = fit(ps("binary"), binomial("probit")),
  poisson = fit(update(ps("count"), ~ . + offset(log(exposure))), poisson()),
  quasipoisson = fit(ps("dispersed"), quasipoisson()),
  negative_binomial = fit(ps("dispersed"), nb()),
  gamma = fit(ps("positive"), Gamma("log")),
  inverse_gaussian = fit(ps("positive"), inverse.gaussian("log")),
  tweedie = fit(ps("claims"), Tweedie(1.5, "log"))
)
json <- jsonlite::toJSON(list(tables = lapply(tables, as.list), fits = fits),
  digits = I(7), auto_unbox = TRUE, na = "null")
writeLines(json, "gam.json")
