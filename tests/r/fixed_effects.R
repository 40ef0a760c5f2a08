# Writes fixed_effects.json: Rscript fixed_effects.R, with fixest 0.14 or later.
library(fixest)
set.seed(1)
d <- expand.grid(year = 1:8, worker = 1:45)
d <- d[runif(nrow(d)) < 0.8 & !(d$worker > 42 & d$year != 3), ]
n <- nrow(d)
d$firm <- (d$worker + rbinom(n, 2, 0.3)) %% 14 + 1
d$state <- d$firm %% 3
d$x1 <- round(rnorm(n) + d$firm / 5, 3)
d$x2 <- round(rnorm(n) + d$year / 3, 3)
d$kind <- sample(c("a", "b", "c"), n, TRUE)
d$w <- round(runif(n, 0.5, 3), 2)
d$y <- round(d$x1 - 2 * d$x2 + sin(d$worker) + d$firm / 4 + rnorm(n) * (1 + d$state), 3)

covariances <- list(
  classical = "iid", HC1 = "hetero", HC2 = "hc2", HC3 = "hc3", worker = ~worker, state = ~state,
  `firm+worker` = ~ firm + worker, `newey-west` = NW(2) ~ worker + year,
  `driscoll-kraay` = DK(2) ~ year
)
terms <- c("worker", "worker + year", "firm + worker + year", "worker + state:year")
fits <- list()
for (term in terms) for (weighted in c(FALSE, TRUE)) {
  formula <- as.formula(paste("y ~ x1 + x2 + kind |", sub(":", "^", term)))
  fit <- feols(formula, d, weights = if (weighted) ~w, fixef.tol = 1e-11, notes = FALSE)
  # fixest floors negative eigenvalues in the columns' own units. Its HC2 and HC3 with the
  # interaction differ from those of lm() with indicators.
  is_definite <- function(v) min(eigen(vcov(fit, v, vcov_fix = FALSE))$values) > 0
  kept <- Filter(is_definite, covariances)
  if (grepl(":", term)) kept[c("HC2", "HC3")] <- NULL
  tables <- lapply(kept, function(v) coeftable(fit, vcov = v))
  fits[[length(fits) + 1]] <- list(
    term = term, weighted = weighted, coef = unname(coef(fit)), n = nobs(fit),
    r2 = unname(r2(fit, c("r2", "ar2", "wr2"))),
    stderr = lapply(tables, function(x) unname(x[, 2])),
    pvalue = lapply(tables, function(x) unname(x[, 4]))
  )
}
jsonlite::write_json(
  list(data = as.list(d), fits = fits), "fixed_effects.json", digits = 12, auto_unbox = TRUE
)
