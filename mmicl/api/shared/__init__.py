"""What the calls share: their arguments, models, examples and results."""
