# Makes covariances.json: an unbalanced, shuffled panel with fixest's multi-way, Newey-West and
# Driscoll-Kraay covariances. Run it in this directory, with fixest 0.14 or later.
library(fixest)
set.seed(4)
d <- expand.grid(year = c(2001:2009, 2013:2019), firm = 1:12)
d <- d[sample(nrow(d), 150), ]
n <- nrow(d)
d$region <- sample(25, n, replace = TRUE)
shock <- function() rnorm(12)[d$firm] + rnorm(19)[d$year - 2000] + rnorm(25)[d$region] + rnorm(n)
d$a <- round(shock(), 2)
d$b <- round(50 + 5 * shock(), 1)
d$y <- round(d$a - 0.1 * d$b + shock(), 2)
d$count <- rpois(n, exp(1 + 0.1 * d$a + 0.3 * shock()))
d$w <- round(runif(n, 0.3, 3), 1)
d$day <- sample(400, n)

types <- list(
  two_way = ~ firm + year, three_way = ~ firm + year + region,
  series = NW(4) ~ day, panel = NW(3) ~ firm + year, panel_default = NW ~ firm + year,
  periods = DK(3) ~ year, periods_default = DK ~ year
)
describe <- function(fit) lapply(types, function(type) {
  s <- summary(fit, vcov = type, vcov_fix = FALSE)
  list(cov = matrix(vcov(s), 3), df = degrees_freedom(s, "t"))
})
fits <- list(
  plain = feols(y ~ a + b, d),
  weighted = feols(y ~ a + b, d, weights = ~w),
  poisson = fepois(count ~ a + b, d, glm.tol = 1e-12, glm.iter = 100)
)
rownames(d) <- NULL
expected <- c(list(data = d), lapply(fits, describe))
jsonlite::write_json(expected, "covariances.json", digits = I(12), auto_unbox = TRUE, dataframe = "columns")
