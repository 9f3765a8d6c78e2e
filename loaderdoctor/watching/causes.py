"""Says why a loop waited for its loader, and what would cure that. It runs in the watcher."""

from loaderdoctor.model.words import counted, duration
from loaderdoctor.watching.followed import FollowedLoader

_MOST_OF = 0.5
_CLEAR_SHARE = 0.7
_FEWEST_LOOKS = 10
_BY_STATE = {
    "running": "were computing or waiting for a core. More workers help only if cores are free.",
    "disk-sleep": "were waiting for a disk. More workers or faster storage would help.",
    "sleeping": "were waiting without the CPU, as for a network or a lock.",
}


def cause_of_waiting(loader: FollowedLoader) -> str:
    """A sentence or two on why the loop waited, or "" if nothing that was measured says."""
    waited = loader.summary().wait_seconds
    if not loader.notes.workers:
        return "It has no workers, so the loop reads each sample itself. Set num_workers."
    if loader.restart_seconds > _MOST_OF * waited:
        return (
            f"Of that, {duration(loader.restart_seconds)} went on starting its workers again, "
            f"{counted(loader.restarts, 'time')}. persistent_workers=True keeps them."
        )
    looks = loader.states_while_reading
    for state, count in looks.most_common(1):
        share = count / looks.total()
        if looks.total() >= _FEWEST_LOOKS and share >= _CLEAR_SHARE and state in _BY_STATE:
            return f"For {share:.0%} of their reading time, its workers {_BY_STATE[state]}"
    return ""
