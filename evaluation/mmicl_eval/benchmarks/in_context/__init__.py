"""Benchmarks whose protocol gives each query its demonstrations."""
