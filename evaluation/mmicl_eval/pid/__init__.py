"""Partial information decomposition: how much of an output is owed to each of two inputs."""

from mmicl_eval.pid.shares import Contributions, contributions
from mmicl_eval.pid.solver import Decomposition, decompose

__all__ = ["Contributions", "Decomposition", "contributions", "decompose"]
