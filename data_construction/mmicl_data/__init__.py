"""Building in-context training data: from sources, through episodes, to shards."""
