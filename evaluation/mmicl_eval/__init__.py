"""Benchmarks, controls, statistics and reports. They see a model only as a `Predictor`."""
