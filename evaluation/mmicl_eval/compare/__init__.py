"""Finished evaluations side by side: runs, suites, and the arms of a study."""
