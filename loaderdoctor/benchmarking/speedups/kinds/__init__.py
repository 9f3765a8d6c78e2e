"""Each module here is one speed-up, and is found by being here.

Its `propose(pipeline)` runs in a real worker, and yields the Changes that may apply, best first.
The first one that keeps the batches usable is timed.
"""
