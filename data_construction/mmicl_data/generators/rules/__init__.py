"""Generated tasks whose rule only the demonstrations reveal."""
