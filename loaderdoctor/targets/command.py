"""An unmodified training command as a target.

A Command is made and checked in the supervisor or the watcher. The session server or the watcher
starts it.
"""

import os
import shutil
import sys
from dataclasses import dataclass
from itertools import pairwise

from loaderdoctor.model import secrets
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.options import require_positive
from loaderdoctor.private_files.other_processes import RUN_ELSEWHERE

MOST_LOADERS = 16


@dataclass(frozen=True, init=False)
class Command:
    """A command line to check or bench: Command("python", "train.py", "--cfg", "a.yaml").

    It is stopped at its training loader. `loaders=N` lets it go on to the Nth loader that it
    iterates, and "all" lets it run to its end.
    """

    words: tuple[str, ...]
    loaders: int | str

    def __init__(self, *words: str | os.PathLike[str], loaders: int | str = 1) -> None:
        if not words:
            raise UsageError("The command is empty. Write it after `--`: -- python train.py")
        if loaders != "all":
            require_positive("loaders", loaders, whole=True, most=MOST_LOADERS)
        vars(self).update(words=tuple(os.fspath(word) for word in words), loaders=loaders)
        secrets.remember_arguments(self.words)

    @property
    def words_to_start(self) -> list[str]:
        """The words to start it with. On Windows, the program is first looked up on PATH.

        Windows looks beside the running program first, and in a venv that is the base Python.
        """
        program, *arguments = self.words
        found = shutil.which(program) if sys.platform == "win32" else None
        return [found or program, *arguments]

    def require_program(self) -> None:
        """Raise UsageError, with a hint, if the command's program cannot be found or run."""
        program = self.words[0]
        if shutil.which(program):
            return
        hint = ""
        if os.path.isfile(program):
            interpreter = "python" if program.endswith(".py") else "bash"
            hint = f" Try: -- {interpreter} {program}"
        elif " " in program or "=" in program:
            hint = " Write its words unquoted, and set variables before `loaderdoctor`."
        raise UsageError(f"Command not found, or not executable: {secrets.redact(program)}.{hint}")

    def require_running_here(self) -> None:
        """Raise UsageError if the program, such as docker or ssh, would run the job elsewhere.

        What a daemon or another machine runs could be neither stopped nor kept from saving.
        """
        program = os.path.basename(next((word for word in self.words if word != "sudo"), ""))
        if program.removesuffix(".exe") in RUN_ELSEWHERE:
            raise UsageError(
                f"{program} would run the job out of loaderdoctor's reach, where it would train "
                "and save. Run loaderdoctor inside the container or the job instead."
            )

    @property
    def shown_words(self) -> tuple[str, ...]:
        """The program, its module and its script. Other words may be secret, and become "..."."""
        program = self.words[0]  # Without its folder, ./run.sh could not be run again.
        shown = [os.path.basename(program) if os.path.isabs(program) else program]
        has_script = False
        for before, word in pairwise(self.words):
            is_code = before.startswith("-") and before.endswith("c") and " " in word
            is_script = word.endswith((".py", ".sh")) and not word.startswith("-") and not is_code
            names_module = "-m" in (word, before) and len(shown) < 3 and "..." not in shown
            if not has_script and (is_script or names_module):
                shown.append(word)
                has_script = is_script
            elif shown[-1] != "...":
                shown.append("...")
        return tuple(map(secrets.redact, shown))

    def __str__(self) -> str:
        return " ".join(self.shown_words)
