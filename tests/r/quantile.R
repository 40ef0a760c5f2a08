# Writes quantile.json: quantreg's fits and standard errors. Run it in this directory.
library(quantreg)
set.seed(1)
n <- 240
d <- data.frame(
  a = round(runif(n, 0, 3), 4), b = round(rnorm(n), 4), g = sample(c("u", "v", "w"), n, TRUE),
  w = round(runif(n, 0.5, 2), 3)
)
d$y <- round(1 + d$a - d$b + (d$g == "v") + (0.5 + d$a) * rt(n, 4), 5)

describe <- function(quantile, se, is_weighted) {
  d$case_weight <- if (is_weighted) d$w else 1
  fit <- rq(y ~ a + b + g, quantile, d, weights = case_weight)
  report <- suppressWarnings(summary(fit, se = se, covariance = TRUE))
  list(
    quantile = quantile, cov_type = se, is_weighted = is_weighted, coef = unname(coef(fit)),
    covariance = report$cov, pvalue = unname(report$coefficients[, 4]),
    aic = if (!is_weighted) as.numeric(AIC(rq(y ~ a + b + g, quantile, d)))
  )
}

cases <- expand.grid(
  quantile = c(0.107, 0.513, 0.707), se = c("nid", "ker"), is_weighted = c(FALSE, TRUE),
  stringsAsFactors = FALSE
)
jsonlite::write_json(
  list(data = d, fits = unname(do.call(Map, c(describe, cases)))), "quantile.json",
  digits = I(12), auto_unbox = TRUE, dataframe = "columns", null = "null"
)
