"""Finds state that reading uses, and that a worker lacks or has another value for.

It runs in the session.
"""

from types import ModuleType

from loaderdoctor.checking.detectors.comparison import Comparison
from loaderdoctor.model import evidence
from loaderdoctor.objects import state
from loaderdoctor.objects.links import Link
from loaderdoctor.objects.ownership import is_user_module
from loaderdoctor.objects.walk import attributes, is_a


def _is_users_global(link: Link) -> bool:
    holder = link.parent.obj if link.parent else None
    return is_a(holder, ModuleType) and is_user_module(attributes(holder).get("__name__"))


class StateComparison(Comparison):
    """Compares a worker's attributes and globals with those of the session."""

    order = 2

    def start(self) -> None:
        self._links = state.state_links(self.baseline.roots)
        self._before = state.snapshot(self._links)

    def compare(self) -> None:
        """Record what the first worker lacks, or has another value for, before and after reading.

        What differs at only one of those times is a lazily filled cache.
        """
        later_links = state.state_links(self.baseline.roots)
        used = self.baseline.trace.names
        if not self.records:
            return
        record = self.records[0]
        early = state.differing_paths(self._links, self._before, record.state_before)
        after = state.snapshot(later_links)
        late = state.differing_paths(later_links, after, record.state_after)
        paths = {path: missing for path, missing in early.items() if path in late}
        # A library that mentions `args` does not mean the script's global.
        used_by_user = self.baseline.trace.names_in_user_code
        paths = {
            path: missing
            for path, missing in paths.items()
            if not _is_users_global(self._links[path]) or path.rpartition(".")[2] in used_by_user
        }
        aware = self.run.parts.worker_init_fn is not None or "get_worker_info" in used
        self.record(evidence.StateCompared(tuple(state.gaps(self._links, paths, used)), aware))
