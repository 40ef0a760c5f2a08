# Times an R expression on request. benchmarks/r_peer.py writes the files and starts this script.
arguments <- commandArgs(TRUE)
setwd(arguments[1])
suppressPackageStartupMessages(library(arguments[2], character.only = TRUE))

read_array <- function(entry) {
  values <- readBin(entry$file, "double", prod(entry$shape))
  if (length(entry$shape) > 1) dim(values) <- entry$shape
  switch(entry$kind,
    number = values,
    integer = as.integer(values),
    factor = factor(values, seq_along(entry$levels) - 1, entry$levels),
    text = entry$levels[values + 1]
  )
}

read_variable <- function(entry) {
  if (is.null(entry$columns)) read_array(entry) else list2DF(lapply(entry$columns, read_array))
}

request <- jsonlite::read_json("request.json", simplifyVector = TRUE)
variables <- list2env(lapply(request$variables, read_variable))
eval(str2expression(request$setup), variables)
timed_code <- str2expression(request$code)
get_seconds <- function() as.numeric(Sys.time())

input <- file("stdin", "r")
while (length(duration <- scan(input, n = 1, quiet = TRUE))) {
  seconds <- NULL
  while (is.null(seconds) || sum(seconds) < duration) {
    start <- get_seconds()
    output <- eval(timed_code, variables)
    seconds <- c(seconds, get_seconds() - start)
  }
  writeBin(c(min(seconds), sum(seconds), length(seconds), as.double(output)), "response")
  cat("\nsample done\n")
  flush(stdout())
}
