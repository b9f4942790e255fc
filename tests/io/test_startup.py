import gc

import pytest

from mmicl.io.startup import collector_paused


def test_the_collector_is_left_as_it_was_even_after_an_error():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
