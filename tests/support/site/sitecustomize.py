"""Run by each Python process of the tests. Collecting garbage is a third of torch's import."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
