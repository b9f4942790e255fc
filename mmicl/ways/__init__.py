"""A way of answering: a model, its wording, its examples, and how they are chosen."""
