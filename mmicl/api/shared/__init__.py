"""What the calls share: their models, examples, prompts and results."""
