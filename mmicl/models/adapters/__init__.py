"""Stock peft adapters, taken as models."""
