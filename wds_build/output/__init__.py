"""Samples to shards, and what is counted and reported of them."""
