"""Making shards: from sources, through rows and episodes, to files."""
