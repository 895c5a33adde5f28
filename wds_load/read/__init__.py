"""The engine: planned steps to byte ranges, checked samples and batches."""
