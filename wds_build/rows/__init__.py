"""Rows to trajectories: one module for each row format, and the table in `formats`."""
