"""Each kind of model as a `Predictor`."""
