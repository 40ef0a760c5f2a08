"""Many small least-squares fits at once: one for each group or window."""
