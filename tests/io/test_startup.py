import gc
import weakref

import pytest

from mmicl.io.startup import collector_paused, lasting_imports


def test_the_collector_is_left_as_it_was_even_after_an_error():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_only_what_is_made_after_the_lasting_imports_is_collected():
    class Loop:
        def __init__(self):
            self.itself = self

    with lasting_imports():
        early = weakref.ref(Loop())
    late = weakref.ref(Loop())
    gc.collect()
    kept = early() is not None, late() is not None
    gc.unfreeze()
    assert kept == (True, False)
    assert gc.isenabled()
