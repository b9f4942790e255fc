"""The playground and the HTTP routes. Calling this package is `mmicl.serve(...)`."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """Importing a subpackage binds its name in `mmicl`, in place of a function of that name."""

    @property
    def __wrapped__(self) -> Callable[..., None]:
        """The function, where `inspect.signature` and notebooks look for it."""
        from mmicl.serve.starting import serve

        return serve

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.__wrapped__(*args, **kwargs)


sys.modules[__name__].__class__ = _CallablePackage
