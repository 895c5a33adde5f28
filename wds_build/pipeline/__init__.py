"""Trajectories to samples: identity, splits, and the pipeline that encodes and lays out."""
