"""Why each sort of object fails, and its repair, written with the user's names.

It runs in the supervisor.
"""

from collections.abc import Iterator

from loaderdoctor.model.code import Culprit, Place
from loaderdoctor.model.remedies import (
    AddSetstate,
    GuardGetattr,
    LeaveOutOfPickle,
    MoveToModule,
    NewLockInWorker,
    OpenForWorkers,
    RegisterReducer,
    Remedy,
)
from loaderdoctor.model.words import with_article
from loaderdoctor.rules.base import Fix
from loaderdoctor.rules.shared.snippets import GETATTR_GUARD, REDUCER_CHANGES

_HANDLES = {
    "opencv": "OpenCV objects wrap C++ state, which cannot be pickled.",
    "h5py": "An h5py object is a handle on an open file, which cannot be pickled.",
    "lmdb": "An lmdb environment or transaction belongs to the process that opened it.",
    "sqlite": "An SQLite connection or cursor belongs to the process that opened it.",
    "file": "An open file cannot be pickled.",
    "socket": "An open connection belongs to the process that made it.",
    "event-loop": "An event loop belongs to the process and thread that run it.",
    "pool": "A pool's threads or processes stay with the process that made it.",
    "thread": "A thread stays in the process that started it.",
    "subprocess": "A subprocess and its pipes belong to the process that started it.",
    "queue": "A queue.Queue holds locks, and connects the threads of one process only.",
    "lock": "A threading lock cannot be pickled, and would not guard other processes anyway.",
}
_HANDLE_ADVICE = {
    "h5py": " Read lengths in __init__ inside `with h5py.File(path) as file:`.",
    "lmdb": " Use readonly=True and lock=False, and close the one that __init__ uses.",
    "event-loop": " Start its thread there too, or call asyncio.run() for each request.",
    "lock": " To guard against other workers, use multiprocessing.Lock() instead.",
}
_NEVER_A_WRITER = " If it is opened for writing, give each worker a file of its own."
_MAY_WRITE = ("file", "h5py", "opencv", "object")
_GETATTR_CAUSES = ("attribute-dict", "forwarding-getattr")
_REDUCERS = {
    "h5py": ("hdf5", ("File", "Group", "Dataset")),
    "opencv": ("clahe", ("CLAHE",)),
    "lmdb": ("lmdb", ("Environment",)),
    "sqlite": ("sqlite", ("Connection", "Cursor")),
    "torch-generator": ("generator", ("Generator",)),
    "module": ("module", ("module",)),
    "dict-view": ("dict_view", ("dict_keys", "dict_values", "dict_items")),
}
"""For each kind of object, the helper that can send it, and the classes that this knows."""
_OPENERS = {
    "VideoCapture": "capture",
    **dict.fromkeys(
        ("BufferedReader", "FileIO", "TextIOWrapper", "NpzFile", "ZipFile", "TarFile"), "open_file"
    ),
}
_TRACKER_FIX = (
    "Keep the tracker out of what the dataset holds: log from the training loop, and give "
    "{holder} only the settings that it reads."
)
# For each cause: why it fails, and the repair.
_CAUSES: dict[str, tuple[str, str]] = {
    "lambda": (
        "Pickle sends a function by its name, and a lambda has none.",
        "Replace the lambda with a `def` at the top level of a module. "
        "Bind values that it captured with functools.partial.",
    ),
    "local-function": (
        "Pickle sends a function by its name, and {subject} cannot be imported.",
        "Move `{last}` to the top level of its module. Make the variables that it captured "
        "into parameters, and bind them with functools.partial({last}, ...).",
    ),
    "local-class": (
        "Pickle sends a class by its name, and {subject} cannot be imported.",
        "Move `class {last}` to the top level of its module, and pass what varies to __init__.",
    ),
    "decorated": (
        "Pickle sends a function by its name, and that name does not lead to {subject} itself.",
        "Define `{last}` at the top level of its module, without its decorators. Call those where "
        "it is used, and give their result another name: `step = decorator({last})`. Bind what "
        "it captured with functools.partial.",
    ),
    "misnamed": (
        "Pickle sends {subject} by its name, and that name leads elsewhere or nowhere.",
        "Make `{last}` a top-level name of its module. If a decorator wraps it, give the "
        "wrapper @functools.wraps. If it was redefined or reloaded, build the dataset again.",
    ),
    "main-definition": (
        "{subject} is defined where a new process cannot import it: in a notebook cell, "
        'or under `if __name__ == "__main__":`.',
        "Move `{last}` into a module and import it from there. In a notebook, give it a cell of "
        "its own that starts with `%%writefile my_data.py`. That cell must hold the imports and "
        "helpers that `{last}` uses, even those of earlier cells, and no code that builds or "
        "checks the dataset. Then run `from my_data import {last}` in the next cell.",
    ),
    "not-importable": (
        "A worker imports {subject} by its module and name, and a new process cannot.",
        "Put the file that defines `{last}` in a folder on sys.path and use a plain import, or "
        "keep only the file's path in {holder} and load the code on first use.",
    ),
    "module": (
        "A module cannot be pickled.",
        "Keep the module's name in {held} and call importlib.import_module where it is used, "
        "or keep just the function that you call.",
    ),
    "generator": (
        "A running generator cannot be pickled, and can be read only once.",
        "Keep a list in {held}, or create the generator inside __iter__.",
    ),
    "dict-view": (
        "A view of a dict, such as .keys() or .values(), cannot be pickled.",
        "Keep the dict itself in {held}, or a list if the dict never changes.",
    ),
    "match": (
        "A regular expression's match object cannot be pickled.",
        "Keep what you need from it instead: bool(match), match.group() or match.span().",
    ),
    "tracker": ("An experiment tracker holds connections and threads.", _TRACKER_FIX),
    "tracker-state": (
        "{type}.__getstate__ returns {a_subject}, and the class has no __setstate__.",
        _TRACKER_FIX,
    ),
    "odd-state": (
        "{type}.__getstate__ returns {a_subject}, and the class has no __setstate__.",
        "Give {type} a __setstate__ that takes that {subject}, or return a dict of attributes "
        "from __getstate__. If the class is not yours, keep it out of {held}.",
    ),
    "attribute-dict": (
        "Pickle looks up optional methods, and {subject}.__getattr__ does not raise "
        "AttributeError for a name that it lacks.",
        "Have {subject}.__getattr__ raise AttributeError for __getstate__ and __setstate__, or "
        "give {holder} a plain dict.",
    ),
    "forwarding-getattr": (
        "Pickle looks up __setstate__ before any attribute is restored, so "
        "{subject}.__getattr__ calls itself without end.",
        "Have {subject}.__getattr__ raise AttributeError for __getstate__ and __setstate__.",
    ),
    "unready-key": (
        "Its keys are {subject} objects that lead back to it, so pickle must hash one before "
        "the attributes that {subject}.__hash__ reads have been restored.",
        "Keep a list there, or key it by the value that {subject}.__hash__ uses. Or remove "
        "__hash__ and __eq__ from {subject}, if each object is only equal to itself.",
    ),
    "constructor": (
        "Pickle rebuilds {subject} with arguments that its constructor does not take.",
        "Give {subject} a __reduce__ that returns a callable and arguments that rebuild it, "
        "or make it a NamedTuple or a dataclass.",
    ),
    "torch-generator": (
        "A torch.Generator pickles its state as a temporary tensor, whose shared memory is "
        "freed before the worker can open it.",
        "Keep a seed in {held} and make the generator where it is used, or draw from torch's "
        "global generator, which every worker seeds differently.",
    ),
    "temporary-tensor": (
        "{subject} makes a new tensor while it is pickled, and its shared memory is freed "
        "before the worker can open it.",
        "Return NumPy arrays or lists from {subject}.__getstate__, or tensors that it keeps.",
    ),
    "autograd": (
        "The tensor is part of an autograd graph, which cannot cross processes.",
        "Compute it under torch.no_grad() or call .detach(). If it must be trained, move "
        "that step into the model.",
    ),
    "process-lock": (
        "It was made by another multiprocessing context than the one that starts the workers.",
        'Make it with multiprocessing.get_context("spawn"), whose objects work under every '
        "start method.",
    ),
    "too-deep": (
        "It is nested more deeply than pickle can recurse.",
        "Flatten it: keep a list of nodes and their indices instead of links.",
    ),
}


def held_name(place: Place) -> str:
    """How a message names what holds the object: "Owner.attribute", or else its path."""
    return f"{place.owner}.{place.attribute}" if place.owner else f"`{place.path}`"


def _opening_remedies(place: Place) -> tuple[Remedy, ...]:
    """The remedy that opens it anew for each worker, if a helper knows its class."""
    helper = _OPENERS.get(place.class_name)
    return (OpenForWorkers(place, helper),) if helper and place.attribute else ()


def open_in_each_process(place: Place) -> Fix:
    """The repair for anything that must not cross processes, by fork or by pickle."""
    return _how_to_open(place)._replace(remedies=_opening_remedies(place))


def _remedies(culprit: Culprit) -> Iterator[Remedy]:
    """The remedies to try for a culprit, best first.

    Sending the thing is better than leaving it out, unless sending it is unsafe.
    """
    place = culprit.place
    cause = culprit.cause
    if cause in _GETATTR_CAUSES and place.class_at:
        yield GuardGetattr(place.class_at)
    helper, classes = _REDUCERS.get(place.kind, ("", ()))
    reducers = [RegisterReducer(place, helper)] if place.class_name in classes else []
    if helper not in REDUCER_CHANGES:
        yield from reducers
    yield from _opening_remedies(place)
    if place.owner and place.class_name in ("lock", "RLock"):
        yield NewLockInWorker(place)
    elif place.owner:
        yield LeaveOutOfPickle(place)
    if helper in REDUCER_CHANGES:
        yield from reducers
    if cause in ("lambda", "local-function", "local-class", "main-definition") and place.source:
        yield MoveToModule(place.source)
    if cause == "odd-state" and place.class_at:
        yield AddSetstate(place.class_at)


def explain_culprit(culprit: Culprit) -> tuple[str, Fix]:
    """Why it fails, and the repair."""
    why, fix = _reason_and_advice(culprit)
    return why, fix._replace(remedies=tuple(_remedies(culprit)))


def _how_to_open(place: Place) -> Fix:
    """Advice, without remedies, on making the object anew in each process."""
    advice = _HANDLE_ADVICE.get(place.kind, "")
    only_reads = place.class_name in ("BufferedReader", "NpzFile", "VideoCapture", "CLAHE")
    if place.kind in _MAY_WRITE and not only_reads:
        advice += _NEVER_A_WRITER
    if not place.owner:
        if place.attribute:
            return Fix(
                f"Open {place.attribute} again in each worker: keep one for each value of "
                f"os.getpid().{advice}"
            )
        return Fix(f"Pass a path or address instead, and open it where it is used.{advice}")
    if place.is_filled_on_use:
        return Fix(
            f"{held_name(place)} is filled on first use, but the main process used it before the "
            "workers started. Keep os.getpid() beside it, and start it afresh when that "
            f"changes.{advice}"
        )
    if not place.directly_held:
        return Fix(
            f"Keep a path or settings in {held_name(place)} instead of the {place.type_name}, "
            f"and create it on first use in each process.{advice}"
        )
    return Fix(
        f"Have {place.owner} create `{place.attribute}` on first use in each process.{advice}"
    )


def _reason_and_advice(culprit: Culprit) -> tuple[str, Fix]:
    """Why a culprit fails, and the advice for it, without remedies."""
    place = culprit.place
    if culprit.cause in _HANDLES:
        return _HANDLES[culprit.cause], open_in_each_process(place)
    if culprit.cause not in _CAUSES:
        if culprit.side == "load":
            return f"Rebuilding {culprit.subject} raises {culprit.error.type}.", Fix(
                f"Repair the __setstate__ or __reduce__ of {culprit.subject}, or keep it out "
                f"of {held_name(place)}."
            )
        what = place.type_name
        if culprit.subject != place.type_name:
            what += f" holds {with_article(culprit.subject)}, which"
        return f"{what} cannot be pickled.", open_in_each_process(place)
    why, text = _CAUSES[culprit.cause]
    if place.path.endswith(".default_factory"):
        text = "Give the defaultdict a named factory, such as int or list, or use dict.get."
    names = {
        "subject": culprit.subject,
        "a_subject": with_article(culprit.subject),
        "last": culprit.subject.rpartition(".")[2],
        "type": place.type_name,
        "holder": place.owner or "the dataset",
        "held": held_name(place),
    }
    why = why.format(**names)
    if culprit.cloudpickle_carries:
        why += " cloudpickle could carry it, but a DataLoader uses plain pickle."
    code = ""
    if culprit.getattr_parameter and culprit.cause in _GETATTR_CAUSES:
        guard = GETATTR_GUARD.format(name=culprit.getattr_parameter)
        code = f"# At the start of {culprit.subject}.__getattr__:\n{guard}"
    return why, Fix(text.format(**names), code)
