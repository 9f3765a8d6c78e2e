"""What a loader is for, as far as its name says."""

import re
from collections.abc import Collection
from itertools import pairwise

TRAINING, EVALUATION = "training", "evaluation"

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
    """`train_eval_loader` evaluates. A file's name, as in "train.py:12 loader", says nothing."""
    words = [word.lower() for word in _WORDS.findall(re.sub(r"^.*\.py:\d+", "", name))]
    if ("train", "val") in pairwise(words):  # The two splits, joined for the last training run.
        return TRAINING
    found = (role for role in (EVALUATION, TRAINING) if any(map(_ROLES[role].fullmatch, words)))
    return next(found, None)


def names_a_loader(name: str) -> bool:
    return bool(re.search(r"loader|(?<![a-z])(dls?|iter)(?![a-z])", name.lower()))


def names_training(name: str) -> bool:
    """As `backward`, `optim` and `train_one_epoch` do, and `train_set` does not."""
    pattern = r"backward|optim|^fit$|(?<![a-z])train(?!.*(loader|set|data|_d[ls]))"
    return bool(re.search(pattern, name.lower()))


def labels_meant_by(wanted: str, labels: Collection[str]) -> list[str]:
    """By the whole label or its name, or else by its line: a name depends on when it was seen."""
    named = [label for label in labels if wanted in (label, label.rpartition(" ")[2])]
    return named or [label for label in labels if label.split()[:1] == wanted.split()[:1]]
