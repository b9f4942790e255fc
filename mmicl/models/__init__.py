"""Model families behind `Backbone`, their checkpoints and their cached features."""
