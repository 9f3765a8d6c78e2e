"""Having each process open a file, connection or native object for itself."""

import ast
import re

from loaderdoctor.model.code import Place
from loaderdoctor.model.remedies import OpenInEachProcess
from loaderdoctor.objects.openers import CLOSING_METHODS, local_names, repeatable_opener
from loaderdoctor.repairing.edits.base import (
    Context,
    Proposal,
    Proposals,
    UserClass,
    is_on_self,
    uses_of,
)
from loaderdoctor.repairing.edits.state import add_to_getstate, kept_on_self, with_names
from loaderdoctor.repairing.source import NoRepair, nodes_of
from loaderdoctor.rules.shared.snippets import PerProcess

_WRITES = re.compile(r"write|put$|commit|flush|create_|truncate|^dump")


def _stores(name: str, *trees: ast.AST) -> list[ast.Attribute]:
    return [one for one in uses_of(name, *trees) if not isinstance(one.ctx, ast.Load)]


def _require_only_read(cls: UserClass, name: str) -> None:
    for use in uses_of(name, cls.node):
        above = cls.source.parents[use]
        is_set = isinstance(above, (ast.Attribute, ast.Subscript)) and above.value is use
        is_set = is_set and isinstance(getattr(above, "ctx", None), ast.Store)
        if is_set or _WRITES.search(getattr(above, "attr", "")):
            raise NoRepair(f"line {use.lineno} changes it, which a second one would not see")


def _require_sources_sent(cls: UserClass, made: ast.Assign) -> None:
    """The proof cannot show this while another culprit keeps workers from starting."""
    getstate = [one for name, one in cls.methods.items() if name == "__getstate__"]
    named = {one.value for one in nodes_of(ast.Constant, *getstate)}
    for use in filter(is_on_self, nodes_of(ast.Attribute, made.value)):
        if use.attr in named:
            raise NoRepair(f"it is made from {use.attr}, which __getstate__ may leave out")


def _keep_other_assignments_working(cls: UserClass, name: str) -> None:
    """A property cannot be assigned to."""
    for file, subclass in cls.subclasses_elsewhere():
        if _stores(name, subclass):
            raise NoRepair(f"{subclass.name} in {file} sets {name} too")
    others = [tree for _, tree in cls.project.others_mentioning(cls.source, cls.node.name)]
    if not all(map(is_on_self, _stores(name, cls.source.tree, *others))):
        raise NoRepair(f"code outside {cls.node.name} sets {name} too")
    for subclass in cls.subclasses:
        if _stores(name, subclass):
            if "__init__" not in local_names(subclass) or "__init__(" in ast.unparse(
                subclass
            ).replace("def __init__(", ""):
                raise NoRepair(f"{subclass.name} sets {name} too")
            cls.source.insert_first(
                subclass, f"{name} = None  # It sets its own, in place of the property.", 1
            )


def _add_slots(cls: UserClass, slots: ast.Assign, handle: PerProcess) -> None:
    names = [one.value for one in nodes_of(ast.Constant, slots.value)]
    if (
        cls.node.bases
        or cls.subclasses
        or "__getstate__" in cls.methods
        or handle.name not in names
    ):
        raise NoRepair(f"{cls.node.name} has __slots__, and other classes or methods bear on them")
    names.remove(handle.name)
    names += [handle.arguments] * bool(handle.needs) + [handle.values]
    cls.source.replace(slots, "__slots__ = " + repr(tuple(names)).replace("'", '"'))
    state = "{name: getattr(self, name) for name in self.__slots__ if hasattr(self, name)}"
    body = f"    state = {state}\n    {handle.in_getstate}\n    return None, state"
    code = f"def __getstate__(self):\n{body}"
    cls.source.add_method(cls.node, code)


def _drop_unused_local(cls: UserClass, name: str) -> None:
    """`file = h5py.File(path)`, once the last attribute that was taken from it is a property."""
    init = cls.methods["__init__"]
    mentions = [one for one in nodes_of(ast.Name, init) if one.id == name]
    for line in init.body if len(mentions) == 2 else ():
        if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == name:
            cls.source.remove(line)


def _resets(cls: UserClass, name: str) -> list[ast.Assign]:
    closing = [method for one, method in cls.methods.items() if one in CLOSING_METHODS]
    lines = nodes_of(ast.Assign, *closing)
    return [one for one in lines if ast.unparse(one) == f"self.{name} = None"]


def _as_property(cls: UserClass, place: Place, name: str) -> Proposal:
    init, source, resets = cls.methods.get("__init__"), cls.source, _resets(cls, name)
    made = [one for one in cls.assignments(name) if one not in resets]
    opener = repeatable_opener(cls.family, init, made[0], name) if init and len(made) == 1 else None
    if not opener:
        raise NoRepair(
            f"no single line of {cls.node.name}.__init__ can be run again in a worker "
            "to make the same thing"
        )
    _require_only_read(cls, name)
    _keep_other_assignments_working(cls, name)
    expression, needs = opener
    _require_sources_sent(cls, made[0])
    if expression == ast.unparse(made[0].value):
        expression = source.text(made[0].value)
    else:
        expression = (
            expression if "\\" in expression or '"' in expression else expression.replace("'", '"')
        )
        if isinstance(base := made[0].value.value, ast.Name) and base.id not in needs:
            _drop_unused_local(cls, base.id)
    kept = kept_on_self(cls, made[0])
    handle = PerProcess(
        name,
        with_names(expression, kept),
        tuple(one for one in needs if one not in kept),
        place.kind,
    )
    os_name = source.imported("os") if "os.getpid" in handle.method else "os"
    source.replace(made[0], handle.in_init)
    for method in (handle.method, handle.setter) if resets else (handle.method,):
        source.add_method(cls.node, method.replace("os.getpid", f"{os_name}.getpid"))
    lines = (one for one in cls.node.body if isinstance(one, ast.Assign))
    if slots := next((one for one in lines if ast.unparse(one.targets[0]) == "__slots__"), None):
        _add_slots(cls, slots, handle)
    else:
        add_to_getstate(cls, place, handle.in_getstate)
    return cls.proposal(f"Have each process make {cls.node.name}.{name} for itself.")


def _lazy_tests(cls: UserClass, name: str) -> list[ast.If]:
    """Those that go on to open it, and not such as the one that close() starts with."""
    forms = (f"self.{name} is None", f"not self.{name}", f"not hasattr(self, '{name}')")
    openers = [one.name for one in cls.methods.values() if _stores(name, one)]
    return [
        one
        for one in nodes_of(ast.If, cls.node)
        if ast.unparse(one.test).partition(" or ")[0] in forms
        and (_stores(name, *one.body) or any(uses_of(opener, *one.body) for opener in openers))
    ]


def _opened_again(cls: UserClass, remedy: OpenInEachProcess, name: str) -> Proposal:
    """It is opened on first use already, but the main process has used it."""
    tests, source = _lazy_tests(cls, name), cls.source
    _require_only_read(cls, name)
    if not remedy.for_fork:
        is_absent = "hasattr" in ast.unparse(tests[0].test)
        reset = f'state.pop("{name}", None)' if is_absent else f'state["{name}"] = None'
        add_to_getstate(cls, remedy.place, f"{reset}  # A worker opens its own.")
        return cls.proposal(f"Leave {cls.node.name}.{name} out of the pickle, for workers to open.")
    pid, getpid = f"_{name.lstrip('_')}_pid", f"{source.imported('os')}.getpid()"
    source.insert_first(cls.node, f"{pid} = None", 1)
    for test in tests:
        source.replace(test.test, f"{source.text(test.test)} or self.{pid} != {getpid}")
        source.insert_after(test.body[-1], f"self.{pid} = {getpid}")
    return cls.proposal(f"Open {cls.node.name}.{name} again in a forked worker.")


def _emptied_in_forks(place: Place, context: Context) -> Proposal:
    source, name = context.project.source(place.source), place.attribute
    tests = (ast.unparse(one.test) for one in nodes_of(ast.If, source.tree))
    is_lazy = any(test.endswith(f" not in {name}") for test in tests)
    for line in source.tree.body if is_lazy else ():
        if re.fullmatch(rf"{name}(: .*)? = (\{{\}}|dict\(\))", ast.unparse(line)):
            os_name = source.imported("os")
            source.insert_after(
                line,
                f'if hasattr({os_name}, "register_at_fork"):  # A forked worker opens its own.\n'
                f"    {os_name}.register_at_fork(after_in_child={name}.clear)",
            )
            return Proposal(
                f"Empty {name} in each forked worker.", context.project.with_edits(source)
            )
    raise NoRepair(f"{name} is a global that your code does not open again on demand")


def open_in_each_process(remedy: OpenInEachProcess, context: Context) -> Proposals:
    place, name = remedy.place, str(remedy.place.attribute)
    if not place.owner and place.attribute and remedy.for_fork:
        yield _emptied_in_forks(place, context)
        return
    cls = context.owner_of(place)
    values = [getattr(one, "value", None) for one in cls.assignments(name)]
    is_many = any(isinstance(one, (ast.ListComp, ast.DictComp)) for one in values)
    if not (place.directly_held or is_many):
        raise NoRepair(f"it lies inside {place.owner}.{name}, and is no attribute of its own")
    if place.kind in ("pool", "thread", "queue", "event-loop", "subprocess", "tracker"):
        raise NoRepair("a second one would not be connected to what the first one runs")
    yield (
        _opened_again(cls, remedy, name)
        if _lazy_tests(cls, name)
        else _as_property(cls, place, name)
    )
