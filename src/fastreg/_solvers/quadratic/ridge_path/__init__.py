"""Ridge regression for many penalties from one decomposition."""
