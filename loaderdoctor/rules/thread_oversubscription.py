"""Reports loading that is slowed by OpenCV's or BLAS's threads in each worker.

It runs in the supervisor.
"""

from loaderdoctor.model.points import Point
from loaderdoctor.model.report import Finding
from loaderdoctor.model.words import counted
from loaderdoctor.rules.base import Rule

RULE = Rule("thread-oversubscription", "warning", lambda run, case: ())
"""This rule finds nothing in a check, which has no timings. Only `bench` reports it."""
LIMIT_THREADS = """\
def limit_threads(worker_id):
    import sys, threadpoolctl
    threadpoolctl.threadpool_limits(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)"""


def finding(limited: Point, free: Point, method: str) -> Finding:
    """The finding for a benchmark whose row with `limited` threads beat the `free` one."""
    return Finding(
        rule=RULE.name,
        severity=RULE.severity,
        path=None,
        message="OpenCV's or BLAS's threads in the workers slow loading down",
        detail=f"With {counted(free.workers, 'worker')}, one thread each gave "
        f"{limited.samples_per_second:,.0f} samples/s instead of {free.samples_per_second:,.0f}. "
        "Nothing limits those libraries' threads in a worker.",
        fix="Pass worker_init_fn=limit_threads, or add its lines to the one you have.",
        fix_code=LIMIT_THREADS,
        start_methods=(method,),
    )
