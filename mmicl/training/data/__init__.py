"""From stored episodes to each rank's micro-batches."""
