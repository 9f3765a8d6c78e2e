"""Gives a live object the private view's functions in place of those that it has kept.

It runs in a session that is a fork of the caller, whose objects are older than the view.
"""

import logging
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from loaderdoctor.objects.links import Link
from loaderdoctor.objects.walk import attributes, is_a, walk_program
from loaderdoctor.private_files.replacing import replacement_of


def _replace_in(holder: Any, original: object, replacement: object) -> None:
    if is_a(holder, partial):
        if holder.func is original:
            holder.__setstate__((replacement, holder.args, holder.keywords, vars(holder)))
    elif is_a(holder, dict):
        for key in [key for key, value in dict.items(holder) if value is original]:
            dict.__setitem__(holder, key, replacement)
    elif not is_a(holder, (FunctionType, MethodType)):
        is_class = is_a(holder, type)
        members = vars(holder) if is_class else attributes(holder)
        for name in [name for name, value in members.items() if value is original]:
            (type if is_class else object).__setattr__(holder, name, replacement)


def replace_held_functions(roots: list[Link]) -> None:
    """Replace each function, such as `self.writer = cv2.imwrite`, that would go round the view."""
    # A FileHandler keeps `open`, to call it later.
    handlers = [Link(reference(), "handler") for reference in vars(logging)["_handlerList"]]
    for link in walk_program([*roots, *handlers]):
        replacement = replacement_of(link.obj)
        if link.parent and replacement is not link.obj:
            _replace_in(link.parent.obj, link.obj, replacement)
