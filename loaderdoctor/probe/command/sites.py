"""Where in the user's program each loader was made."""

import sys
import weakref
from typing import Any

from loaderdoctor.model.code import Frame, innermost_of_yours
from loaderdoctor.objects.frames import stack_from
from loaderdoctor.objects.ownership import is_our_file

_TORCH_DATA = ("torch/utils/data", "torch\\utils\\data")


class Sites:
    def __init__(self) -> None:
        self._by_loader: weakref.WeakKeyDictionary[Any, Frame] = weakref.WeakKeyDictionary()
        self._by_dataset: dict[int, Frame] = {}
        self._labels: list[str] = []

    def note(self, loader: Any, dataset: object) -> None:
        frame: Any = sys._getframe()
        while is_our_file(frame.f_code.co_filename):
            frame = frame.f_back
        stack = tuple(one for one in stack_from(frame) if not one.file.startswith(_TORCH_DATA))
        if site := innermost_of_yours(stack):
            # A trainer rebuilds the user's loader. The user knows it by their own line.
            rebuilt = self._by_dataset.get(id(dataset)) if site is not stack[-1] else None
            self._by_loader[loader] = self._by_dataset[id(dataset)] = rebuilt or site

    def of(self, loader: Any) -> Frame | None:
        return self._by_loader.get(loader)

    def new_label(self, loader: Any) -> str:
        site = self.of(loader)
        self._labels.append(label := f"{site.file}:{site.line}" if site else "loader")
        return label if (count := self._labels.count(label)) == 1 else f"{label} #{count}"
