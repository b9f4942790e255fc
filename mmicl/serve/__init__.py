"""The playground and the HTTP routes."""
