"""Block elimination of a categorical term with many levels, whose Gram block is diagonal."""
