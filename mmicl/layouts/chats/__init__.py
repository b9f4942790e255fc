"""Dialogues, as other trainers keep them."""
