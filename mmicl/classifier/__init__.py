"""Labelled examples in, labels out."""

from mmicl.classifier.core import Classifier, Demonstration, Prediction
from mmicl.classifier.examples import read_examples

__all__ = ["Classifier", "Demonstration", "Prediction", "read_examples"]
