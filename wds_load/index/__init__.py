"""A dataset's manifest and counts, and the choice of samples from those alone."""
