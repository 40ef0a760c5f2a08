# Makes formulas.json: data, seeded random formulas, and what R's lm and splines say of them.
# Run it in this directory, with R 4.3 or later: earlier ones leave tied knots on the boundary.
library(splines)
set.seed(1)
create_rows <- function(n, spread) data.frame(
  a = round(runif(n, 1, 4 * spread), 2), b = round(rnorm(n) * spread, 2),
  c = round(50 + 10 * rexp(n) * spread, 1), k = sample(2001:2003, n, replace = TRUE),
  g = sample(c("p", "q", "r"), n, replace = TRUE), h = sample(c("u", "v"), n, replace = TRUE)
)
d <- create_rows(240, 1)
d$y <- round(d$a * (d$g == "q") + sin(d$b) + rnorm(240), 2)
new <- create_rows(6, 1.3)
d$flag <- d$c > 57
new$flag <- new$c > 57

factors <- c(
  "a", "b", "c", "g", "h", "g", "h", "factor(k)", "log(a)", "sqrt(c)", "I(b^2)", "I(a * b - 1)",
  "exp(b)", "scale(c)", "poly(b, 2)", "bs(a, df = 4)", "ns(c, 2)", "sin(a)", "flag", "I(b > 0)"
)
create_term <- function() {
  x <- sample(factors, 3)
  switch(sample(9, 1),
    x[1], x[1], paste0(x[1], ":", x[2]), paste(x[1], "*", x[2]), paste(x[1], "/", x[2]),
    paste(x, collapse = ":"), paste0("(", paste(x, collapse = " + "), ")^2"),
    paste0("(", x[1], " + ", x[2], "):", x[3]), paste(x[1], "*", x[2], "-", x[1])
  )
}
describe_fit <- function(index) {
  right <- paste(replicate(sample(3, 1), create_term()), collapse = " + ")
  text <- paste0("y ~ ", right, sample(c("", "", "", " - 1", " + 0"), 1))
  fit <- lm(as.formula(text), d, tol = 1e-11)
  if (!length(attr(terms(fit), "term.labels"))) return(NULL)
  list(
    formula = text, terms = I(attr(terms(fit), "term.labels")), df = fit$df.residual,
    rss = deviance(fit), fitted = unname(fitted(fit)[1:6]),
    predicted = if (!anyNA(coef(fit))) unname(suppressWarnings(predict(fit, new))) else list()
  )
}

d$tied <- pmax(d$b, 0)
new$tied <- c(-1, 0, 0.01, 0.5, 2, 5)
describe_basis <- function(text) {
  model <- terms(suppressWarnings(model.frame(as.formula(paste("~", text)), d)))
  unname(suppressWarnings(model.matrix(model, new))[, -1, drop = FALSE])
}
bases <- c(
  "scale(c)", "poly(c, 1)", "poly(c, 6)", "poly(b, 3, raw = TRUE)", "poly(log(a), 2)", "bs(a)",
  "bs(c, df = 7)", "bs(b, df = 5, degree = 1)", "bs(a, knots = c(3, 2), degree = 2)", "ns(a)",
  "ns(c, df = 5)", "ns(b, knots = c(-1, 0.5))", "ns(tied, df = 4)", "bs(tied, df = 5)",
  "I(-b^2 + k %% 2 + b %/% 0.3)"
)
expected <- list(
  data = d, new = new, fits = Filter(Negate(is.null), lapply(1:150, describe_fit)),
  bases = sapply(bases, describe_basis, simplify = FALSE)
)
jsonlite::write_json(expected, "formulas.json", digits = I(12), auto_unbox = TRUE, dataframe = "columns")
