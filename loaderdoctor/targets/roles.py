"""The names of loaders: which one a user means, and whether it trains or evaluates.

Any process may use it.
"""

import re
from collections.abc import Collection
from itertools import pairwise

from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.words import listed

TRAINING = "training"
EVALUATION = "evaluation"

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SUFFIX = r"(?:data)?(?:loaders?|sets?|dl|iter)?"
_ROLES = {
    TRAINING: re.compile(rf"(?:(?:pre)?train(?:ing|val)?|trn|tr){_SUFFIX}"),
    EVALUATION: re.compile(
        r"(?:val|valid|validate|validation|eval|evaluate|evaluation|test|testing|dev|predict|"
        rf"inference|query|gallery){_SUFFIX}"
    ),
}


def role_in(name: str) -> str | None:
    """TRAINING or EVALUATION, if a word of the name says which, and otherwise None.

    `train_eval_loader` evaluates. A file's name, as in "train.py:12 loader", says nothing.
    """
    words = [word.lower() for word in _WORDS.findall(re.sub(r"^.*\.py:\d+", "", name))]
    if ("train", "val") in pairwise(words):  # The two splits, joined for the last training run.
        return TRAINING
    for role in (EVALUATION, TRAINING):
        if any(_ROLES[role].fullmatch(word) for word in words):
            return role
    return None


def names_a_loader(name: str) -> bool:
    """Whether the name sounds like a loader's, as `val_loader`, `dl` and `train_iter` do."""
    return bool(re.search(r"loader|(?<![a-z])(dls?|iter)(?![a-z])", name.lower()))


def names_training(name: str) -> bool:
    """Whether the name sounds like training.

    `backward`, `optim` and `train_one_epoch` do, and `train_set` does not.
    """
    pattern = r"backward|optim|^fit$|(?<![a-z])train(?!.*(loader|set|data|_d[ls]))"
    return bool(re.search(pattern, name.lower()))


def location_and_name(label: str) -> tuple[str, str]:
    """The parts of a label such as "a.py:3 loader". The first is "" if it has no location."""
    located = re.fullmatch(r"(.*?:\d+) ([^#].*)", label)
    return (located[1], located[2]) if located else ("", label)


def short_name(label: str) -> str:
    """A name for a loader that needs no quotes: "loaders.val-2" for "a.py:3 loaders['val'] #2"."""
    original, _, copy = label.partition(" #")
    _, name = location_and_name(original)
    name = re.sub(r"[^\w:/-]+", ".", name).strip(".")
    return f"{name}-{copy}" if copy else name


def labels_named(wanted: str, labels: Collection[str]) -> list[str]:
    """The labels, such as "train.py:12 loader", that are `wanted` or have that name."""
    return [
        label for label in labels if wanted in (label, label.rpartition(" ")[2], short_name(label))
    ]


def labels_meant_by(wanted: str, labels: Collection[str]) -> list[str]:
    """The labels that `wanted` names, or else those on its line.

    A loader's name depends on when it was seen.
    """
    on_its_line = [label for label in labels if label.split()[:1] == wanted.split()[:1]]
    return labels_named(wanted, labels) or on_its_line


def no_such_loader(wanted: str, labels: Collection[str]) -> UsageError:
    """The error for a name that means none of the labels."""
    names = dict.fromkeys(map(short_name, labels))
    known = f"It has {listed(names)}." if any(names) else "It has only one."
    return UsageError(f"The target has no loader called {wanted!r}. {known}")
