"""Cells to pictures and frames."""
