"""Turns what earlier releases stored into its present form, as it is read."""
