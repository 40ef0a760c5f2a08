"""The objective function: losses, links and penalties."""
