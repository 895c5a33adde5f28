"""The parts of the benchmarks: measuring, the peers, and a slow link."""
