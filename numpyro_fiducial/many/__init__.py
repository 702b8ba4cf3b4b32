"""Many data sets at once: compiled batches, padding to common sizes, and stacked results."""
