"""What an editor is given and gives back, and the look-ups in a class that editors share.

It runs in the supervisor.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from loaderdoctor.model.code import Frame, Place
from loaderdoctor.model.runs import Run
from loaderdoctor.repairing.project import Project, shown
from loaderdoctor.repairing.source import NoRepair, SourceFile
from loaderdoctor.repairing.syntax import last_name, nodes_of, own_nodes, spans_line


class Proposal(NamedTuple):
    """The project with one edit made, which has yet to be proved."""

    summary: str
    project: Project
    changes: str = ""
    """What this edit may change, beyond what its remedy always may. If anything, it is unsafe."""


Proposals = Iterator[Proposal]


@dataclass(frozen=True)
class Context:
    """What an editor knows beside its remedy."""

    project: Project
    made_at: Callable[[], Frame | None]
    """Gives the line that makes the loader, if the user's code does."""
    has_all_loaders: bool
    """Whether the proof covers the program's other loaders too, as it does for a command."""
    runs: Sequence[Run] = ()
    """The runs of the faulty loader."""

    @property
    def is_stream(self) -> bool:
        return any(run.loader.shape == "stream" for run in self.runs)

    def class_at(self, frame: Frame | None) -> "UserClass":
        """The class that starts at the frame's line, or whose method does."""
        source = self.project.source(frame)
        assert frame
        node = source.definition_at(frame.line)
        cls = node if isinstance(node, ast.ClassDef) else source.parents[node]
        if not isinstance(cls, ast.ClassDef):
            raise NoRepair(f"{node.name} is not a method of a class")
        return UserClass(self.project, source, cls)

    def owner_of(self, place: Place) -> "UserClass":
        """The class whose method sets the attribute, which may be a base of the object's."""
        if not place.owner:
            raise NoRepair("no class of yours holds it")
        is_code = place.kind in ("lambda", "function", "class")
        if place.source and place.source != place.class_at and not is_code:
            source = self.project.source(place.source)
            for cls in reversed(nodes_of(ast.ClassDef, source.tree)):
                if spans_line(cls, place.source.line):
                    return UserClass(self.project, source, cls)
        return self.class_at(place.owner_at)


def uses_of(name: str, *trees: ast.AST) -> list[ast.Attribute]:
    """Each use of an attribute of that name, on any object."""
    return [use for use in nodes_of(ast.Attribute, *trees) if use.attr == name]


def returned_values(method: ast.AST) -> list[ast.expr]:
    """The expressions that the method returns or yields."""
    found = (node for node in own_nodes(method) if isinstance(node, (ast.Return, ast.Yield)))
    return [node.value for node in found if node.value]


def parts_by_path(value: ast.expr) -> dict[str, ast.expr]:
    """The items of a tuple, list or dict, by their paths in the sample.

    Anything else is one part.
    """
    if isinstance(value, (ast.Tuple, ast.List)):
        return {f"[{position}]": part for position, part in enumerate(value.elts)}
    if isinstance(value, ast.Dict):
        return {
            f"[{ast.unparse(key)}]": part
            for key, part in zip(value.keys, value.values, strict=True)
            if key
        }
    return {"": value}


def is_on_self(node: ast.Attribute) -> bool:
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def _derived(names: set[str], tree: ast.AST) -> Iterator[ast.ClassDef]:
    """The tree's classes that derive from one of `names`, directly or through each other."""
    for cls in sorted(nodes_of(ast.ClassDef, tree), key=lambda node: node.lineno):
        if any(last_name(base) in names for base in cls.bases):
            names = names | {cls.name}
            yield cls


@dataclass(frozen=True)
class UserClass:
    """A class in one of the user's files, with look-ups of its methods and relatives."""

    project: Project
    source: SourceFile
    node: ast.ClassDef

    @property
    def methods(self) -> dict[str, ast.FunctionDef]:
        return {node.name: node for node in self.node.body if isinstance(node, ast.FunctionDef)}

    @property
    def subclasses(self) -> list[ast.ClassDef]:
        """Its subclasses in the same file."""
        return list(_derived({self.node.name}, self.source.tree))

    def subclasses_elsewhere(self) -> Iterator[tuple[str, ast.ClassDef]]:
        """Its subclasses in the project's other files, each with its file's path."""
        for path, tree in self.project.others_mentioning(self.source, self.node.name):
            yield from ((shown(path), cls) for cls in _derived({self.node.name}, tree))

    @property
    def family(self) -> list[ast.ClassDef]:
        """Itself, and its subclasses in any file."""
        return [self.node, *self.subclasses, *(cls for _, cls in self.subclasses_elsewhere())]

    @property
    def bases(self) -> list[ast.ClassDef]:
        """The project's classes that it may derive from, by their names."""
        found, waiting = [self.node], [self.node]
        while waiting:
            for base in waiting.pop().bases:
                name = ast.unparse(base).partition("[")[0].rpartition(".")[2]
                trees = self.project.trees_mentioning(self.source, f"class {name}")
                classes = nodes_of(ast.ClassDef, *trees)
                known = {(cls.name, cls.lineno) for cls in found}
                new = [
                    cls for cls in classes if cls.name == name and (name, cls.lineno) not in known
                ]
                found += new
                waiting += new
        return found[1:]

    def statements_setting(self, name: str) -> list[Any]:
        """The statements that set or delete self.name."""
        uses = (use for use in uses_of(name, self.node) if is_on_self(use))
        return [self.source.statement_of(use) for use in uses if not isinstance(use.ctx, ast.Load)]

    def proposal(self, summary: str) -> Proposal:
        """A proposal of the edits that are pending in the class's file."""
        return Proposal(summary, self.project.with_edits(self.source))
