"""The user's files as the repairs so far leave them.

Only `write` touches the disk.

It runs in the supervisor.
"""

import ast
import difflib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from loaderdoctor.model.code import Frame
from loaderdoctor.model.errors import UsageError
from loaderdoctor.objects.source import is_main_guard
from loaderdoctor.repairing.nearby_files import INSTALLED, NearbyFiles, files_near
from loaderdoctor.repairing.notebooks import notebook_as_script
from loaderdoctor.repairing.source import NoRepair, SourceFile, module_name_of
from loaderdoctor.repairing.syntax import names_called, names_imported, nodes_of

IMPORTING_BY_NAME = {
    *("import_module", "__import__", "run_path"),
    *("module_from_spec", "exec_module", "load_module", "load_source"),
}
TAKING_A_CONFIGURED_NAME = {*IMPORTING_BY_NAME, "instantiate", "locate", "get_method"}
_OUR_PACKAGE = Path(__file__).resolve().parents[1]
"""In a clone of loaderdoctor it lies in the current folder, but is not the user's code."""


def shown(path: Path) -> str:
    """The path as messages and diffs show it: relative to the current folder, if it lies there."""
    with suppress(ValueError):
        return path.relative_to(Path.cwd().resolve()).as_posix()
    return path.as_posix()


def files_imported_by(path: Path, tree: ast.Module) -> Iterator[Path]:
    """The project's files that the file's import statements may mean.

    They are looked for in the folders around it, and in the current folder and its `src`.
    """
    modules = [alias.name for statement in nodes_of(ast.Import, tree) for alias in statement.names]
    for statement in nodes_of(ast.ImportFrom, tree):
        modules += [f"{statement.module or ''}.{alias.name}" for alias in statement.names]
    here = Path.cwd().resolve()
    for root in {*path.parents, here, here / "src"}:
        for module in modules:
            location = root
            for part in filter(None, module.split(".")):
                location = location / part
                files = location.with_suffix(".py"), location / "__init__.py"
                yield from (file.resolve() for file in files if file.is_file())


def _words_of_imports(tree: ast.Module) -> set[str]:
    """The words in the file's import statements, and in the texts that import_module may get."""
    words = names_imported(tree)
    if "import_module" in names_called(tree):
        constants = (str(constant.value) for constant in nodes_of(ast.Constant, tree))
        texts = [text for text in constants if not text.endswith(".py")]
        words.update(re.findall(r"[\w-]+", " ".join(texts)))
    return words


def _is_installed(name: str) -> bool:
    return name in sys.modules or find_spec(name) is not None


def _is_of_pytest(path: Path, tree: ast.Module) -> bool:
    """Whether the file holds tests. A script that evaluates a model may have such a name too."""
    functions = nodes_of(ast.FunctionDef, tree)
    has_tests = any(function.name.startswith("test_") for function in functions)
    return path.name.startswith("test_") and has_tests and not any(map(is_main_guard, tree.body))


def _lines_for_a_diff(data: bytes) -> list[bytes]:
    """A file's lines, with the note that a diff needs if the last has no newline."""
    *lines, unended = data.split(b"\n")
    ended = [line + b"\n" for line in lines]
    if unended:
        ended.append(unended + b"\n\\ No newline at end of file\n")
    return ended


@contextmanager
def _staged(path: Path, data: bytes) -> Iterator[str]:
    """A file beside `path`, with its owner and permissions, that is ready to take its place."""
    descriptor, name = tempfile.mkstemp(".tmp", f".{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        with suppress(AttributeError, PermissionError):
            os.chown(name, -1, path.stat().st_gid)  # A member of its group may do this much.
            os.chown(name, path.stat().st_uid, -1)
        shutil.copystat(path, name)  # That includes its access control list.
        os.utime(name)
        yield name
    finally:
        Path(name).unlink(missing_ok=True)


class _Parsed:
    """A file that is only searched. Each repair that is tried searches all of them again."""

    def __init__(self, path: Path, code: bytes) -> None:
        self._path = path
        self.tree = ast.parse(code)

    @cached_property
    def files_imported(self) -> set[Path]:
        return set(files_imported_by(self._path, self.tree))

    @cached_property
    def words_of_imports(self) -> set[str]:
        return _words_of_imports(self.tree)

    @cached_property
    def is_of_pytest(self) -> bool:
        return _is_of_pytest(self._path, self.tree)


@dataclass(frozen=True)
class Project:
    """The contents of the files that have been edited so far."""

    patched: dict[Path, bytes] = field(default_factory=dict)
    originals: dict[Path, bytes] = field(default_factory=dict)
    """As first read. Every later state of the project shares this."""
    parsed: dict[tuple[Path, bytes], "_Parsed"] = field(
        default_factory=dict, compare=False, repr=False
    )
    """The files that have been searched, by their paths and code. That is shared too."""
    listed: dict[Path, NearbyFiles] = field(default_factory=dict, compare=False, repr=False)
    """The files near each folder. That is shared too."""

    def data(self, path: Path) -> bytes:
        """The file's contents, with the edits so far."""
        if path not in self.originals:
            self.originals[path] = path.read_bytes()
        return self.patched.get(path, self.originals[path])

    def source(self, frame: Frame | None) -> SourceFile:
        """A new SourceFile for the frame's file. It raises NoRepair if that is not the user's."""
        if frame is None:
            raise NoRepair("no line of your code makes it")
        path = Path(frame.file).resolve()
        if not frame.yours or not path.is_file() or INSTALLED.intersection(path.parts):
            raise NoRepair(f"{frame.file} is not a file of your project")
        return SourceFile(path, self.data(path))

    def _code_of(self, path: Path) -> bytes:
        """The code of a file that is only searched."""
        if path.suffix == ".ipynb":
            return notebook_as_script(path, path.stat().st_mtime_ns).encode()
        return self.patched.get(path) or path.read_bytes()

    def _parse(self, path: Path, code: bytes) -> _Parsed:
        if (path, code) not in self.parsed:
            self.parsed[path, code] = _Parsed(path, code)
        return self.parsed[path, code]

    def nearby(self, source: SourceFile) -> NearbyFiles:
        folder = source.path.parent
        if folder not in self.listed:
            self.listed[folder] = files_near(folder)
        return self.listed[folder]

    def _files_near(self, source: SourceFile) -> set[Path]:
        return {path for path in self.nearby(source).paths if not path.is_relative_to(_OUR_PACKAGE)}

    def _others_near(self, source: SourceFile) -> Iterator[tuple[Path, bytes]]:
        """The other files near `source` that can be read, each with its code."""
        for path in self._files_near(source) - {source.path}:
            with suppress(OSError, ValueError):
                yield path, self._code_of(path)

    def modules_near(self, source: SourceFile) -> set[str]:
        """The names under which the files near `source` may be imported."""
        return set(map(module_name_of, self._files_near(source)))

    def with_what_they_import(self, paths: Iterable[Path]) -> dict[Path, ast.Module]:
        """The files, and all of the project's that they import, directly or through others."""
        trees: dict[Path, ast.Module] = {}
        waiting = list(paths)
        while waiting:
            path = waiting.pop()
            if path not in trees and not path.is_relative_to(_OUR_PACKAGE):
                with suppress(OSError, SyntaxError, ValueError):
                    parsed = self._parse(path, self._code_of(path))
                    trees[path] = parsed.tree
                    waiting += parsed.files_imported
        return trees

    def importers_of(self, source: SourceFile) -> set[Path]:
        """The files near `source` that may import it, directly or through others, but no tests."""
        waiting = [source.module_name]
        unread = dict(self._others_near(source))
        read: dict[Path, _Parsed] = {}
        found: set[Path] = set()
        while waiting:
            module = waiting.pop()
            for path in [path for path, code in unread.items() if module.encode() in code]:
                with suppress(SyntaxError, ValueError):
                    read[path] = self._parse(path, unread.pop(path))
            importers = {one for one in read.keys() - found if module in read[one].words_of_imports}
            found |= importers
            waiting += map(module_name_of, importers)
        return {path for path in found if not read[path].is_of_pytest}

    def found_through_the_path(self, source: SourceFile, trees: Iterable[ast.Module]) -> set[Path]:
        """The files near `source` that the trees may import once sys.path has their folder."""
        words = names_imported(*trees)
        tops = {word for word in words if word.isidentifier() and not _is_installed(word)}
        return {path for path in self._files_near(source) if module_name_of(path) in tops}

    def modules_to_import_by_name(self, source: SourceFile) -> set[Path]:
        """The files near `source`, but no scripts or tests."""
        return {
            path
            for path, tree in self.others_mentioning(source, "")
            if not _is_of_pytest(path, tree) and not any(map(is_main_guard, tree.body))
        }

    def importing_by_name(self, source: SourceFile, modules: set[str]) -> set[Path]:
        """The files that import by a configured name, and may so reach `source`.

        Such a file imports one of `modules`, or is a script beside or above `source`.
        """
        found = set()
        for path, tree in self.others_mentioning(source, *TAKING_A_CONFIGURED_NAME):
            is_above = source.path.is_relative_to(path.parent)
            is_script = any(map(is_main_guard, tree.body))
            may_load_it = is_above and is_script and names_called(tree) & TAKING_A_CONFIGURED_NAME
            if (may_load_it or names_imported(tree) & modules) and not _is_of_pytest(path, tree):
                found.add(path)
        return found

    def others_mentioning(
        self, source: SourceFile, *words: str
    ) -> Iterator[tuple[Path, ast.Module]]:
        """The other files near `source` that contain one of the words, each with its tree.

        A repair could break them, though the check never ran them.
        """
        for path, code in self._others_near(source):
            if any(word.encode() in code for word in words):
                with suppress(SyntaxError, ValueError):
                    yield path, self._parse(path, code).tree

    def trees_mentioning(self, source: SourceFile, *words: str) -> list[ast.Module]:
        """The file itself, and the project's others that have one of the words."""
        return [source.tree, *(tree for _, tree in self.others_mentioning(source, *words))]

    def with_edits(self, *sources: SourceFile) -> "Project":
        """A new project, in which the pending edits of `sources` are made."""
        edited = {source.path: source.result() for source in sources}
        return replace(self, patched=self.patched | edited)

    def diff_from(self, earlier: "Project") -> str:
        """A unified diff from the `earlier` state of the project to this one."""
        lines: list[bytes] = []
        for path, data in self.patched.items():
            old, new = _lines_for_a_diff(earlier.data(path)), _lines_for_a_diff(data)
            name = os.fsencode(shown(path).lstrip("/"))
            if b" " in name:
                name += b"\t"  # git reads a name that has a space up to a tab.
            lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        return b"".join(lines).decode("utf-8", "surrogateescape")

    def _require_unchanged(self, path: Path) -> None:
        if path.read_bytes() != self.originals[path]:
            raise UsageError(f"{shown(path)} has changed meanwhile, so nothing was written.")

    def write(self) -> None:
        """Write the patched files over the user's: all of them, or none.

        The new and the old contents are both staged first, so neither a full disk nor a file that
        Windows has locked can leave half of a repair.
        """
        for path in self.patched:
            if not os.access(path, os.W_OK):  # Replacing it would need only the folder's consent.
                raise UsageError(f"{shown(path)} is read-only, so nothing was written.")
        replaced: list[Path] = []
        with ExitStack() as stack:
            try:
                new, old = {}, {}
                for path, data in self.patched.items():
                    new[path] = stack.enter_context(_staged(path, data))
                    old[path] = stack.enter_context(_staged(path, self.originals[path]))
                for path in self.patched:
                    self._require_unchanged(path)
                for path in self.patched:
                    os.replace(new[path], path)
                    replaced.append(path)
            except OSError as error:
                message = f"Cannot write {shown(path)}: {error.strerror}. Nothing was written."
                raise UsageError(message) from None
            finally:
                if len(replaced) < len(self.patched):
                    for path in replaced:
                        os.replace(old[path], path)
