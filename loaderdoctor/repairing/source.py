"""A file of the user's: read through `ast`, and edited through LibCST, which keeps its layout.

It runs in the supervisor.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from loaderdoctor.repairing.imports import import_order, leading_imports, present_spelling
from loaderdoctor.repairing.syntax import DEFINITIONS, Definition, Located, local_names, nodes_of

_BARE_LINE_FEED = re.compile(rb"(?<!\r)\n")

Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
Edit = Callable[[Any], object]
"""Takes a LibCST node, of whichever kind is edited, and returns the node or list to put there."""


class NoRepair(Exception):
    """Raised to decline a repair. Its text completes "It was not repaired, as ..."."""


def module_name_of(path: Path) -> str:
    """The last part of the name under which the file is imported."""
    return path.parent.name if path.stem == "__init__" else path.stem


def statements(code: str, blank_lines: int = 0) -> list[Statement]:
    """The code as LibCST statements, with that many blank lines above the first."""
    module = cst.parse_module(code + "\n")
    first, *rest = module.body
    lines = [cst.EmptyLine(indent=False)] * blank_lines + list(module.header)
    return [first.with_changes(leading_lines=lines), *rest]


def spaced(statement: Statement, blank_lines: int) -> Statement:
    """The statement, with that many blank lines above it and its comments."""
    lines = list(statement.leading_lines)
    while lines and not lines[0].comment:
        lines.pop(0)
    return statement.with_changes(leading_lines=[cst.EmptyLine(indent=False)] * blank_lines + lines)


class _Edits(cst.CSTTransformer):
    """Makes a file's pending edits in its LibCST tree."""

    def __init__(self, edits: dict[cst.CSTNode, list[Edit]]) -> None:
        self.edits = edits

    def on_leave(self, original_node: cst.CSTNode, updated_node: Any) -> Any:
        """Make the node's edits in turn.

        An edit of a statement returns a list, and the next edit is made to its last item.
        """
        before: list[cst.CSTNode] = []
        for edit in self.edits.get(original_node, ()):
            result = edit(updated_node)
            if result == []:
                return cst.FlattenSentinel(before)
            if isinstance(result, list):
                *more, updated_node = result
                before += more
            else:
                updated_node = result
        return cst.FlattenSentinel([*before, updated_node]) if before else updated_node


class SourceFile:
    """One parsed file of the user's, with its pending edits.

    Edits are collected, and `result` makes them all.
    """

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self.module_name = module_name_of(path)
        try:
            self.tree = ast.parse(data)
            self._module = cst.parse_module(data)
        except (SyntaxError, ValueError, cst.ParserSyntaxError):
            raise NoRepair(f"{path.name} cannot be parsed") from None
        if self._module.bytes != data:
            raise NoRepair(f"{path.name} would not be written back byte for byte")
        self._lines = re.split(r"\r\n|\r|\n", self._module.code)
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }
        self._edits: dict[cst.CSTNode, list[Edit]] = defaultdict(list)
        self._imports: list[str] = []

    @cached_property
    def _positions(self) -> Mapping[cst.CSTNode, CodeRange]:
        return MetadataWrapper(self._module, unsafe_skip_copy=True).resolve(PositionProvider)

    def _column(self, line: int, offset: int | None) -> int:
        """The column in characters, as LibCST counts, for an offset in bytes, as `ast` counts."""
        return len(self._lines[line - 1].encode()[:offset].decode())

    def concrete(self, node: Located) -> Any:
        """The LibCST node for an `ast` node. It raises NoRepair if a statement shares its line."""
        last = node.end_lineno or node.lineno
        start = node.lineno, self._column(node.lineno, node.col_offset)
        end = last, self._column(last, node.end_col_offset)
        for candidate, span in self._positions.items():
            if (span.start.line, span.start.column) != start:
                continue
            if isinstance(node, ast.expr):
                if (
                    isinstance(candidate, cst.BaseExpression)
                    and (span.end.line, span.end.column) == end
                ):
                    return candidate
            elif isinstance(candidate, cst.BaseCompoundStatement) or (
                isinstance(candidate, cst.SimpleStatementLine) and len(candidate.body) == 1
            ):
                return candidate
        raise NoRepair(f"line {node.lineno} of {self.path.name} holds more than the one statement")

    def text(self, node: ast.AST) -> str:
        """The node's code, as the user wrote it."""
        return ast.get_source_segment("\n".join(self._lines), node) or ast.unparse(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that contain `node`, from its parent out to the module."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def top_level(self, node: ast.AST) -> ast.stmt:
        """The statement at the module's top level that is or contains `node`."""
        found = [node, *self.around(node)][-2]
        assert isinstance(found, ast.stmt)
        return found

    def statement_of(self, node: ast.AST) -> ast.stmt:
        """The innermost statement that is or contains `node`."""
        return next(outer for outer in (node, *self.around(node)) if isinstance(outer, ast.stmt))

    def function_around(self, node: ast.AST) -> ast.FunctionDef | None:
        return next(
            (outer for outer in self.around(node) if isinstance(outer, ast.FunctionDef)), None
        )

    def definition_at(self, line: int) -> Definition:
        """The function or class that starts on that line, or has a decorator there."""
        for node in ast.walk(self.tree):
            if isinstance(node, DEFINITIONS):
                decorator_lines = [decorator.lineno for decorator in node.decorator_list]
                if line == node.lineno or line in decorator_lines:
                    return node
        raise NoRepair(f"line {line} of {self.path.name} does not start a function or class")

    def unused_name(self, name: str) -> str:
        """`name`, with a number after it if the file uses it already."""
        nodes = ast.walk(self.tree)
        taken = {
            *local_names(self.tree),
            *(node.id for node in nodes if isinstance(node, ast.Name)),
        }
        names = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 3))]
        return next(candidate for candidate in names if candidate not in taken)

    def edit(self, node: Located, change: Edit) -> None:
        """Have `result` put what `change` returns in place of the node."""
        self._edits[self.concrete(node)].append(change)

    def replace(self, node: Located, code: str) -> None:
        """Put `code` in place of an expression or a statement. A statement's comments stay."""

        def expression(old: cst.BaseExpression) -> cst.BaseExpression:
            new = cst.parse_expression(f"({code})")
            return new.with_changes(
                lpar=[*old.lpar, *new.lpar[1:]], rpar=[*new.rpar[:-1], *old.rpar]
            )

        def statement(old: Statement) -> list[Statement]:
            new = statements(code)
            new[0] = new[0].with_changes(leading_lines=old.leading_lines)
            if hasattr(old, "trailing_whitespace"):
                new[-1] = new[-1].with_changes(trailing_whitespace=old.trailing_whitespace)
            return new

        self.edit(node, expression if isinstance(node, ast.expr) else statement)

    def call_through(self, call: ast.Call, function: str) -> None:
        """Route a call through `function`, so that `open(path)` becomes `function(open, path)`."""

        def changed(old: cst.Call) -> cst.Call:
            return old.with_changes(func=cst.Name(function), args=[cst.Arg(old.func), *old.args])

        self.edit(call, changed)

    def insert_before(self, node: ast.stmt, code: str) -> None:
        self.edit(node, lambda old: [*statements(code), old])

    def insert_after(self, node: ast.stmt, code: str, blank_lines: int = 0) -> None:
        self.edit(node, lambda old: [old, *statements(code, blank_lines)])

    def insert_first(self, holder: Definition | ast.For, code: str, blank_lines: int = 0) -> None:
        """Insert code first in the body of a function, class or loop, after any docstring."""
        if isinstance(holder, DEFINITIONS) and ast.get_docstring(holder) is not None:
            self.insert_after(holder.body[0], code, blank_lines)
        elif blank_lines:
            self.edit(holder.body[0], lambda old: [*statements(code), spaced(old, blank_lines)])
        else:
            self.insert_before(holder.body[0], code)

    def add_method(self, cls: ast.ClassDef, code: str) -> None:
        self.insert_after(cls.body[-1], code, blank_lines=1)

    def add_definition(self, before: ast.AST, definition: Statement) -> None:
        """Add a function or class at the top level, ahead of the statement that holds `before`."""
        self.edit(self.top_level(before), lambda old: [spaced(definition, 2), spaced(old, 2)])

    def add_after_imports(self, code: str) -> None:
        """Add code at the top level, after the leading imports and before any definition."""
        first = next((node for node in self.tree.body if not self.is_among_imports(node)), None)
        if first is None:
            raise NoRepair(f"{self.path.name} has nothing but imports")
        self.edit(first, lambda old: [*statements(code, 2), spaced(old, 2)])

    def is_among_imports(self, statement: ast.stmt) -> bool:
        """Whether it is the docstring, a leading import, or code between those imports."""
        imports = leading_imports(self.tree)
        if imports:
            return statement.lineno <= imports[-1].lineno
        return statement is self.tree.body[0] and ast.get_docstring(self.tree) is not None

    def imported_packages(self) -> set[str]:
        """The packages that the file imports at its top."""
        return {
            (getattr(node, "module", None) or alias.name).partition(".")[0]
            for node in leading_imports(self.tree)
            if not getattr(node, "level", 0)
            for alias in node.names
        }

    def imported(self, module: str, name: str | None = None) -> str:
        """How to write the module, or the name from it. It is imported if need be."""
        if spelling := present_spelling(self.tree, module, name):
            return spelling
        line = f"from {module} import {name}" if name else f"import {module}"
        imports = nodes_of((ast.Import, ast.ImportFrom), self.tree)
        same_imports = [node for node in imports if ast.unparse(node) == line]
        if local_names(self.tree).count(name or module) > len(same_imports):
            if name:
                package, dot, rest = module.partition(".")
                return f"{self.imported(package)}{dot}{rest}.{name}"
            raise NoRepair(f"{self.path.name} uses the name {module} for something else")
        if line not in self._imports:
            self._imports.append(line)
        return name or module

    def _add_import(self, line: str) -> None:
        """Add an import of one name, in its sorted place among the leading imports."""
        (new,) = nodes_of((ast.Import, ast.ImportFrom), ast.parse(line))
        new_order = import_order(new)
        new_name = new.names[0].name
        imports = leading_imports(self.tree)
        for node in imports:
            is_from_same_module = new_order.is_from_import and import_order(node) == new_order
            if (
                is_from_same_module
                and node.lineno == node.end_lineno
                and "*" not in self.text(node)
            ):
                names = [ast.unparse(alias) for alias in node.names]
                later = (position for position, name in enumerate(names) if name > new_name)
                names.insert(next(later, len(names)), new_name)
                self.replace(node, f"from {new_order.module} import {', '.join(names)}")
                return
        alike = [
            node
            for node in imports
            if import_order(node).is_third_party == new_order.is_third_party
        ]
        futures = [node for node in imports if import_order(node).module == "__future__"]
        earlier = [node for node in alike if import_order(node) < new_order] or futures
        if earlier or (imports and new_order.is_third_party):
            self.insert_after((earlier or imports)[-1], line)
        elif alike:
            self.edit(
                alike[0],
                lambda old: [
                    statements(line)[0].with_changes(leading_lines=old.leading_lines),
                    old.with_changes(leading_lines=[]),
                ],
            )
        elif ast.get_docstring(self.tree) is not None:
            self.insert_after(self.tree.body[0], line, blank_lines=1)
        else:
            gap = 1 if imports else 2
            self._edits[self.concrete(self.tree.body[0])].insert(
                0, lambda old: [*statements(line), spaced(old, gap)]
            )

    def result(self) -> bytes:
        """The file's contents with all edits made. It raises NoRepair if they do not compile."""
        try:
            data = self._module.visit(_Edits(self._edits)).bytes
            if not _BARE_LINE_FEED.search(self._module.bytes) and b"\r\n" in data:
                data = _BARE_LINE_FEED.sub(b"\r\n", data)  # LibCST leaves those within a string.
            for line in self._imports:  # One at a time, so that each finds its place.
                patched = SourceFile(self.path, data)
                patched._add_import(line)
                data = patched.result()
            compile(data, self.path.name, "exec", dont_inherit=True)
        except (SyntaxError, UnicodeError, cst.ParserSyntaxError, cst.CSTValidationError):
            raise NoRepair(f"the edit of {self.path.name} would not be valid Python") from None
        return bytes(data)
