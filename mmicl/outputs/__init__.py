"""Owning and checking what commands write, and finding stored work again."""
