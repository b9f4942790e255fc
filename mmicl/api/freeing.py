"""Returning the memory of a call's model, which a notebook would otherwise keep."""

import sys
from collections.abc import Callable
from functools import wraps

from mmicl.api.arguments import P, R
from mmicl.predictors.base import Predictor


def freeing_models(function: Callable[P, R]) -> Callable[P, R]:
    """Afterwards, return the memory of the model that a call loaded, unless it was given one."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        is_lent = any(isinstance(each, Predictor) for each in (*args, *kwargs.values()))
        try:
            return function(*args, **kwargs)
        finally:
            if "torch" in sys.modules and not is_lent:
                import torch

                from mmicl.models.memory import give_back

                give_back()
                torch.cuda.empty_cache()

    return call
