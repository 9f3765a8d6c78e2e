"""find_unpicklable on a million dicts with two culprits, against pickle.dumps without them."""

import pickle
import sys
import threading

from loaderdoctor import find_unpicklable
from tools.timing import median_seconds, print_ratios

RECORDS = 1_000_000


def main():
    healthy = [{"id": n, "file": f"images/{n}.jpg", "label": n % 1000} for n in range(RECORDS)]
    faulty = list(healthy)
    faulty[900_000] = {**healthy[900_000], "lock": threading.Lock()}
    faulty[-1] = {**healthy[-1], "step": lambda: None}

    def search(load):
        paths = [culprit.path for culprit in find_unpicklable(faulty, load=load)]
        assert paths == ["obj[900000]['lock']", "obj[999999]['step']"], paths

    actions = {
        "pickle.dumps, healthy": lambda: pickle.dumps(healthy),
        "find_unpicklable": lambda: search(True),
        "find_unpicklable, load=False": lambda: search(False),
    }
    limits = {"find_unpicklable": 3, "find_unpicklable, load=False": 2}
    return not print_ratios(median_seconds(actions, repeats=5), limits)


if __name__ == "__main__":
    sys.exit(main())
