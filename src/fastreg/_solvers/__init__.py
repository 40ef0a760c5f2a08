"""Plain functions on arrays and moments. No scikit-learn."""
