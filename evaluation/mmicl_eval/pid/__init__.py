"""Partial information decomposition: how much of an output is owed to each of two inputs."""

from mmicl_eval.pid.shares import contributions
from mmicl_eval.pid.solver import decompose

__all__ = ["contributions", "decompose"]
