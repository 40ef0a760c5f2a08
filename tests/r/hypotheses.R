# Makes hypotheses.json: data, with the tests of car, lmtest and sandwich. Run it in this directory.
suppressMessages({ library(car); library(sandwich); library(lmtest) })
set.seed(2)
n <- 90
d <- data.frame(a = round(rexp(n) + 0.2, 2), town = sample(c("Bath", "New York", "York"), n, TRUE))
d$b <- round(60 + 4 * d$a + 5 * (d$town == "York") + rnorm(n, 0, 6), 1)
d$kind <- sample(c("p", "q", "r"), n, TRUE)
d$y <- round(log(d$a) + 0.03 * d$b + (d$town == "York") * d$a / 2 + rnorm(n) * (0.5 + d$a / 2), 2)
d$count <- rpois(n, exp(0.6 + 0.2 * d$y))
d$w <- round(runif(n, 0.3, 3), 1)
d$firm <- sample(20, n, TRUE)
d$region <- sample(15, n, TRUE)

rhs <- "~ log(a) + b * town + kind"
tight <- glm.control(1e-14, 200)
fitters <- list(
  weighted = function(rhs) lm(as.formula(paste("y", rhs)), d, weights = w),
  poisson = function(rhs) glm(as.formula(paste("count", rhs)), poisson, d, control = tight),
  gamma = function(rhs) glm(as.formula(paste("I(count + 1)", rhs)), Gamma("log"), d, control = tight)
)
describe <- function(name) {
  large <- fitters[[name]](rhs)
  small <- fitters[[name]]("~ log(a) + town")
  covariances <- list(classical = vcov(large), HC3 = vcovHC(large, "HC3"), cluster = vcovCL(large, d$firm))
  constraints <- c("log(a) = 1", "2 * townYork - kindq = b + 0.5", "(Intercept) = kindr")
  tests <- lapply(covariances, function(v) {
    terms <- car:::Anova.default(large, vcov. = v, test.statistic = "Chisq")
    list(
      wald = linearHypothesis(large, constraints, vcov. = v, test = "Chisq")$Chisq[2],
      terms = terms$Chisq, df = terms$Df,
      nested = waldtest(small, large, vcov = v, test = "Chisq")$Chisq[2]
    )
  })
  table <- anova(small, large, test = if (name == "poisson") "Chisq" else "F")
  c(tests, list(
    statistic = if (name == "poisson") table$Deviance[2] else table$F[2],
    pvalue = table[2, ncol(table)], vif = unname(suppressMessages(vif(large)))
  ))
}
expected <- sapply(names(fitters), describe, simplify = FALSE)
full <- subset(d, !(town == "York" & kind == "r"))
expected$empty_cell <- unname(as.matrix(suppressMessages(Anova(lm(y ~ a + town * kind, full))))[1:4, ])
series <- lm(y ~ a + b, d)
expected$newey_west <- unname(NeweyWest(series, lag = 3, prewhite = FALSE, adjust = TRUE))
jsonlite::write_json(c(list(data = d), expected), "hypotheses.json", digits = I(12), auto_unbox = TRUE, dataframe = "columns")
