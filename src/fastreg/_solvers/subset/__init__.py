"""Forward, backward, stepwise and best-subset selection."""
