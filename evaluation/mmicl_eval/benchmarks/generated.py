"""The generated sets of `mmicl tasks`, scored by real benchmarks' rules under their own names."""

from typing import ClassVar

from mmicl_eval.benchmarks.matching import Raven, Winoground
from mmicl_eval.benchmarks.yes_no import Mme

_ORIGIN = "mmicl tasks"


class Pairs(Winoground):
    """Generated pairs of captions that differ in word order. Not Winoground."""

    origin: ClassVar[str] = _ORIGIN
    hub: ClassVar[str] = ""


class Matrices(Raven):
    """Generated 2 by 2 matrices. Not Raven's."""

    needs: ClassVar[str] = "exp-N/ folders"
    origin: ClassVar[str] = _ORIGIN


class Checks(Mme):
    """Generated questions on colour and shape. Not MME."""

    origin: ClassVar[str] = _ORIGIN
    hub: ClassVar[str] = ""
