"""Design matrices: each storage behind one interface."""
