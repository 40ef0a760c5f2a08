# Writes instruments.json: a panel, and fixest's two-stage least squares fits to it.
# Run it in this directory, with fixest 0.14 or later.
library(fixest)
setFixest_notes(FALSE)
set.seed(1)
d <- expand.grid(year = 1:6, worker = 1:24)
d <- d[runif(nrow(d)) < 0.85 & (d$worker < 24 | d$year == 1), ]
n <- nrow(d)
draw <- function() round(rnorm(n), 2)
d$state <- (d$worker - 1) %/% 2
d$region <- sample(1:15, n, replace = TRUE)
d$judge <- sample(c("a", "b", "c", "d"), n, replace = TRUE)
d$w <- round(runif(n, 0.2, 3), 1)
for (name in c("x", "z1", "z2", "z3")) d[[name]] <- draw()
effect <- rnorm(24)[d$worker]
confounder <- draw()
d$d1 <- round(d$z1 + 0.5 * d$z2 + (d$judge == "b") + 0.3 * d$x + effect + confounder + draw(), 2)
d$d2 <- round(d$z3 - 0.5 * d$z2 + confounder + draw(), 2)
d$y <- round(1 + d$x + 2 * d$d1 - d$d2 + effect + confounder + draw() * (0.5 + abs(d$z1)), 2)

formulas <- list(
  "y ~ x + [d1 ~ z1]" = y ~ x | d1 ~ z1,
  "y ~ x + [d1 + d2 ~ z1 + z2 + z3]" = y ~ x | d1 + d2 ~ z1 + z2 + z3,
  "y ~ 0 + x + [d1 ~ z1 + z2]" = y ~ 0 + x | d1 ~ z1 + z2,
  "y ~ x + [d1 ~ judge + exp(z1)]" = y ~ x | d1 ~ judge + exp(z1),
  "y ~ x + [d1 + d2 ~ z1 + z2 + z3] | worker" = y ~ x | worker | d1 + d2 ~ z1 + z2 + z3,
  "y ~ [d1 ~ z1 + z2] | worker + year" = y ~ 1 | worker + year | d1 ~ z1 + z2
)
covariances <- list(
  classical = "iid", HC1 = "hetero", state = ~state, region = ~region,
  "state region" = ~ state + region, "newey-west" = NW(2) ~ worker + year,
  "driscoll-kraay" = DK(2) ~ year
)

describe <- function(formula, covariance, is_weighted) {
  fit <- feols(
    formulas[[formula]], d, vcov = covariances[[covariance]],
    weights = if (is_weighted) ~w, fixef.tol = 1e-11
  )
  y <- d$y[obs(fit)]
  w <- d$w[obs(fit)]^is_weighted
  table <- coeftable(fit)
  tests <- fitstat(fit, ~ ivwald1 + wh + sargan)
  get_statistics <- function(prefix) {
    unname(lapply(tests[startsWith(names(tests), prefix)], function(x) if (is.list(x)) x$stat))
  }
  list(
    formula = formula, covariance = covariance, is_weighted = is_weighted,
    names = I(sub("^fit_", "", rownames(table))), coef = I(unname(table[, 1])),
    stderr = I(unname(table[, 2])), pvalue = I(unname(table[, 4])), n_samples = nobs(fit),
    r2 = 1 - sum(w * resid(fit)^2) / sum(w * (y - weighted.mean(y, w))^2),
    first_stage_f = get_statistics("ivwald1"),
    wu_hausman = get_statistics("wh")[[1]], sargan = get_statistics("sargan")[[1]]
  )
}

cases <- expand.grid(
  formula = names(formulas), covariance = names(covariances), is_weighted = c(FALSE, TRUE),
  stringsAsFactors = FALSE
)
cases <- cases[!cases$is_weighted | cases$covariance %in% c("classical", "HC1", "state"), ]
rownames(d) <- NULL
jsonlite::write_json(
  list(data = d, fits = unname(do.call(Map, c(describe, cases)))), "instruments.json",
  digits = I(12), auto_unbox = TRUE, dataframe = "columns", null = "null"
)
