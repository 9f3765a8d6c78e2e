"""Writes the scripts for the front of a session's PATH, which keep a shell in the view.

They stand in for the file commands of shell_commands.py, and for the programs that would change an
owner, lose our variables, or start or end a process outside the session.

It runs in the session server, or in a session that was forked from it.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

from loaderdoctor.private_files import landlock, shell_commands, writing_programs
from loaderdoctor.private_files.areas import GUARDED_FILE, Areas
from loaderdoctor.private_files.children import (
    BASH_START_FILE,
    BOOTSTRAP_FOLDER,
    NEEDING_START_FILE,
    REDIRECTING_TO_A_FILE,
    SH_AS_BASH,
    SH_START_FILE,
    USERS_BASH_VARIABLE,
    pattern_needing_bash,
)
from loaderdoctor.private_files.command_lines import (
    CHANGING_OWNERS,
    REAL_COMMANDS,
    REPLACED_BY_PATH,
)
from loaderdoctor.private_files.other_processes import KILLING_BY_NAME, OUT_OF_REACH, RUN_ELSEWHERE
from loaderdoctor.private_files.view import COUNTER_FILE

_PYTHON_COMMANDS = ("python", "python3", "torchrun", "accelerate")
_REFUSED_FILE = "refused"
_KILL = """
kill() {{
    case "$*" in *%*|-[0lL]|-[0lL]\\ *) command kill "$@";; *) {script} "$@";; esac
}}
"""
"""Code for bash and sh. A shell's own kill is left with its own jobs, and with questions."""
_SH = """
if [ "$1" = -c ] && printf %s "$2" | grep -qE {pattern}; then
    code=$2
    shift 2
    set -- -c {start}"; $code" "$@"
elif [ -f "$1" ] && grep -qE {pattern} "$1"; then
    case $1 in */*) set -- -c {start}'; . "$0"' "$@";; *) set -- -c {start}'; . "./$0"' "$@";; esac
fi
exec /bin/sh"""
"""For sh, which is made to read our functions before code or a script that may need them."""
_HANDING_TO_BASH = """
if [ -f "$1" ]; then cat "$1"; else printf %s "$*"; fi | grep -qE {pattern} && exec {script} "$@"
"""
"""For sh, which reads no start file."""
_MAKE = """
text=$(cat GNUmakefile makefile Makefile *.mk 2>/dev/null)
if printf %s "$text" | grep -qE {pattern} && ! printf %s "$text" | grep ^SHELL | grep -qv '/sh$'
then set -- SHELL={script} "$@"; fi
exec {real}"""
"""The same for make's recipes, unless they ask for another shell than sh."""
_SH_PYTHON = """
{name}() {{ PYTHONPATH={bootstrap}${{PYTHONPATH:+:$PYTHONPATH}} command {name} "$@"; }}
"""
"""Code for sh. Unlike a script on PATH, it still comes first once an environment is activated."""
_ENV = """
case $1 in -|-i|--ignore-environment) shift; exec {clearing} "$@";; esac
bootstrap={bootstrap} next=setting
for word; do
    shift
    case $next:$word in
        setting:-u|setting:--unset) next=name;;
        name:PYTHONPATH) next=setting word=LOADERDOCTOR_UNSET; export PYTHONPATH="$bootstrap";;
        name:*) next=setting;;
        setting:-uPYTHONPATH|setting:--unset=PYTHONPATH) export PYTHONPATH="$bootstrap"; continue;;
        setting:PYTHONPATH="$bootstrap"*) ;;
        setting:PYTHONPATH=*) word=PYTHONPATH=$bootstrap:${{word#*=}};;
        setting:-*|setting:*=*) ;;
        *) next=command;;
    esac
    set -- "$@" "$word"
done
exec {real}"""
"""For env, which may be told to clear, unset or replace PYTHONPATH."""
_BASH_COME_FIRST = """
loaderdoctor_comes_first() {{
    local scripts={ours} bootstrap={bootstrap}
    [[ $PATH == "$scripts"* ]] || PATH=$scripts${{PATH//"$scripts"/}}
    [[ ${{PYTHONPATH-}} == "$bootstrap"* ]] ||
        export PYTHONPATH=$bootstrap${{PYTHONPATH:+:$PYTHONPATH}}
    local redirecting={redirecting}
    if [[ -e {refused} && $1 =~ $redirecting ]]; then
        exit 1
    fi
}}
{functions}
set -o functrace
trap '{{ loaderdoctor_comes_first "$BASH_COMMAND" "$_"; }} 2>/dev/null' DEBUG
"""
"""Code for BASH_ENV. Bash runs its function before each command, with $_ last to keep that.

Once a write has been refused, a `>` ends the shell, as it could really mark that step as done.
"""
_BASH_ENTER = """
{command}() {{
    if [[ ! -e {counter} || $# == 0 || ${{@: -1}} == [-+]* ]]; then
        builtin {command} "$@"
    else
        local location
        location=$({locate} "${{@: -1}}") && builtin {command} "${{@:1:$#-1}}" "$location"
    fi
}}
"""
"""Code for BASH_ENV. After entering the real folder, or none, a `>` would hit the wrong file."""
_WITH_OUR_COMMANDS = """
for word; do
    shift
    case $word in {commands}) word={scripts}/${{word##*/}};; esac
    set -- "$@" "$word"
done
exec {real}"""
"""For find and xargs, which may be told to run /bin/rm."""
_FLOCK = """
next=option
for word; do
    shift
    case $next:$word in
        option:-*[wE]|option:--timeout|option:--wait|option:--conflict-exit-code) next=value;;
        option:-*) ;;
        option:*[!0-9]*) next=command word={lock}${{word##*/}};;
        option:*) next=command;;
        value:*) next=option;;
    esac
    set -- "$@" "$word"
done
exec {real}"""
"""The first word that is no option, and no option's value, names the file or a descriptor."""


def _write_script(folder: str, name: str, lines: str) -> None:
    """Write an executable shell script, whose last line is given the script's arguments."""
    script = Path(folder, name)
    script.write_text(f'#!/bin/sh\n{lines} "$@"\n')
    script.chmod(0o700)


def _write_calling_script(folder: str, name: str, *arguments: str, first_line: str = "") -> None:
    """Write a script that calls shell_commands.main with its name, `arguments`, and its own."""
    # The project's folder is taken off the path, since it may have a file such as getopt.py.
    module = shell_commands.__name__
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {module} as it; it.main()"
    command = shlex.join([sys.executable, "-c", code, name, *arguments])
    call = f"PYTHONPATH={shlex.quote(BOOTSTRAP_FOLDER)} exec {command}"
    _write_script(folder, name, f"{first_line}\n{call}")


def _write_file_command_script(folder: str, name: str, real: str, with_overlay: bool) -> None:
    shortcut = ""
    if name == "ln" and with_overlay:  # A dataset's many symbolic links need no Python each.
        shortcut = f'case $1 in -s*|-[!-]*s*) exec {shlex.quote(real)} "$@";; esac'
    _write_calling_script(folder, name, real, first_line=shortcut)


def _write_env_script(folder: str) -> None:
    """Write a script for `env`, which keeps our variables when it is told to drop them."""
    if real := shutil.which("env"):
        _write_calling_script(folder, "env-i", real)
        clearing = shlex.quote(os.path.join(folder, "env-i"))
        bootstrap = shlex.quote(BOOTSTRAP_FOLDER)
        code = _ENV.format(clearing=clearing, bootstrap=bootstrap, real=shlex.quote(real))
        _write_script(folder, "env", code)


def _write_refusing_scripts(folder: str) -> None:
    """Write scripts in place of the programs that would have another process act."""
    for name in filter(shutil.which, RUN_ELSEWHERE):
        message = shlex.quote(f"{name} was not run, as it {OUT_OF_REACH}.")
        _write_script(folder, name, f"echo {message} >&2\nfalse")


def _write_killing_scripts(folder: str) -> str:
    """Write scripts that end no process outside the session, and return a shell's code for them."""
    for name in filter(shutil.which, KILLING_BY_NAME):
        _write_script(folder, name, "false")  # As when no process matches.
    _write_calling_script(folder, "kill")
    return _KILL.format(script=shlex.quote(os.path.join(folder, "kill")))


def _needing_bash() -> str:
    return shlex.quote(pattern_needing_bash(landlock.is_available()))


def _write_sh_script(folder: str, functions: str) -> None:
    start_file = Path(folder, SH_START_FILE)
    start_file.write_text(functions)
    start = shlex.quote(f". {shlex.quote(str(start_file))}")
    code = _SH.format(start=start, pattern=shlex.quote(NEEDING_START_FILE))
    if os.path.exists(as_bash := os.path.join(folder, SH_AS_BASH)):
        code = _HANDING_TO_BASH.format(script=shlex.quote(as_bash), pattern=_needing_bash()) + code
    _write_script(folder, "sh", code)


def _write_bash_in_place_of_sh(folder: str) -> None:
    if not (bash := shutil.which("bash")):
        return
    _write_script(folder, SH_AS_BASH, f"exec {shlex.quote(bash)} -O xpg_echo")
    if real := shutil.which("make"):
        script = shlex.quote(os.path.join(folder, SH_AS_BASH))
        code = _MAKE.format(script=script, real=shlex.quote(real), pattern=_needing_bash())
        _write_script(folder, "make", code)


def _write_python_scripts(folder: str) -> None:
    """Write scripts for `python` and its launchers, which put our folder back on PYTHONPATH.

    They are needed after `export PYTHONPATH=$PWD`, for a Python in which loaderdoctor is not
    installed.
    """
    for name in filter(shutil.which, _PYTHON_COMMANDS):
        lines = [
            f'export PYTHONPATH={shlex.quote(BOOTSTRAP_FOLDER)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            f"rest=${{PATH##*{shlex.quote(folder)}:}}",
            f'exec "$(PATH=$rest; command -v {name})"',
        ]
        _write_script(folder, name, "\n".join(lines))


def _write_git_script(folder: str) -> None:
    """Write a script for git, which scripts ask for their commit from within a new run folder.

    That folder lies in the store, so the question is put in the real folder above it. A question
    about changed files would write git's index, and so gets a copy.
    """
    if real := shutil.which("git"):
        changes = shlex.quote(os.path.join(os.path.dirname(folder), "changes", ""))
        index = shlex.quote(os.path.join(os.path.dirname(folder), "git-index-"))
        lines = [
            "case $1 in --no-pager|-P|--no-optional-locks) shift;; esac",
            '[ "$1" = -C ] && cd "$2" >/dev/null 2>&1 && shift 2',
            "case $1 in rev-parse|describe|diff|log|show|status)",
            f"    here=$(pwd -P) changes={changes}",
            '    key=${here#"$changes"}',
            '    [ "$key" = "$here" ] || cd "$(cat "$changes${key%%/*}/origin")";;',
            "esac",
            "case $1 in describe|diff|status)",
            f"    index=$({shlex.quote(real)} rev-parse --git-path index 2>/dev/null)",
            f'    [ -f "$index" ] && /bin/cp -p "$index" {index}$$ &&',
            f"        export GIT_INDEX_FILE={index}$$;;",
            "esac",
            "export GIT_OPTIONAL_LOCKS=0",
            f"exec {shlex.quote(real)}",
        ]
        _write_script(folder, "git", "\n".join(lines))


def _write_flock_script(folder: str) -> None:
    """Write a script for flock, which locks a file of the session's own, and keeps no job out."""
    if real := shutil.which("flock"):
        lock = shlex.quote(os.path.join(os.path.dirname(folder), "lock-"))
        _write_script(folder, "flock", _FLOCK.format(lock=lock, real=shlex.quote(real)))


def _bash_code_to_come_first(folder: str) -> str:
    """Code for bash that keeps our scripts in use.

    Activating another environment puts its Python ahead of them. This undoes that.
    """
    ours, bootstrap = shlex.quote(f"{folder}:"), shlex.quote(BOOTSTRAP_FOLDER)
    # A function comes before a program of its name, even if that is a whole path.
    functions = (
        f'function {path} {{ {shlex.quote(os.path.join(folder, name))} "$@"; }}'
        for path, name in REPLACED_BY_PATH.items()
    )
    return _BASH_COME_FIRST.format(
        ours=ours,
        bootstrap=bootstrap,
        functions="\n".join(functions),
        redirecting=shlex.quote(REDIRECTING_TO_A_FILE),
        refused=shlex.quote(os.path.join(folder, _REFUSED_FILE)),
    )


def _bash_code_to_enter_folders(folder: str) -> str:
    """Write the script that locates a folder, and return bash's code for `cd` and `pushd`."""
    _write_calling_script(folder, "loaderdoctor-locate")
    locate = shlex.quote(os.path.join(folder, "loaderdoctor-locate"))
    counter = shlex.quote(os.path.join(os.path.dirname(folder), COUNTER_FILE))
    return "".join(
        _BASH_ENTER.format(command=name, locate=locate, counter=counter) for name in ("cd", "pushd")
    )


def _bash_code_to_keep_files(folder: str) -> str:
    """Code for bash that refuses `>` on an existing file, unless the gatekeeper sees to that."""
    marker = shlex.quote(os.path.join(os.path.dirname(folder), GUARDED_FILE))
    return f"\n[[ -e {marker} ]] || set -o noclobber\n"


def _write_guarding_scripts(folder: str, areas: Areas) -> None:
    """Refuse the writes of writing_programs.py, unless the gatekeeper sees to that.

    A program that has a script already gets the test at the top of that.
    """
    marker = shlex.quote(os.path.join(areas.store, GUARDED_FILE))
    refuse = f"{{ : >> {shlex.quote(os.path.join(folder, _REFUSED_FILE))}; exit 1; }}"
    writable = os.pathsep.join(path for path in areas.shared if path != "/dev")
    guard = [sys.executable, "-I", "-S", writing_programs.__file__, writable]
    for name in writing_programs.PATHS_WRITTEN_BY:
        if real := shutil.which(name):
            script = Path(folder, name)
            if not script.exists():
                _write_script(folder, name, f"exec {shlex.quote(real)}")
            test = f'[ -e {marker} ] || {shlex.join([*guard, name])} "$@" || {refuse}'
            script.write_text(script.read_text().replace("\n", f"\n{test}\n", 1))


def _write_running_scripts(folder: str) -> None:
    """Write scripts for the programs that run a command which they are given."""
    commands, scripts = "|".join(REAL_COMMANDS), shlex.quote(folder)
    for name in ("find", "xargs"):
        if real := shutil.which(name):
            code = _WITH_OUR_COMMANDS.format(
                commands=commands, scripts=scripts, real=shlex.quote(real)
            )
            _write_script(folder, name, code)


def write_scripts(folder: str, areas: Areas, with_overlay: bool) -> dict[str, str]:
    """Write all the scripts into `folder`, and return the variables that lead a shell to them."""
    variables = {"PATH": os.pathsep.join([folder, os.environ.get("PATH", os.defpath)])}
    for name in shell_commands.FILE_COMMANDS:
        if real := shutil.which(name):
            _write_file_command_script(folder, name, real, with_overlay)
    for name in filter(shutil.which, CHANGING_OWNERS):
        _write_script(folder, name, "true")
    _write_env_script(folder)
    _write_refusing_scripts(folder)
    bash_code = sh_code = ""
    if not landlock.can_refuse_signals():
        bash_code = sh_code = _write_killing_scripts(folder)
    if not with_overlay:
        bootstrap = shlex.quote(BOOTSTRAP_FOLDER)
        for name in ("python", "python3"):
            sh_code += _SH_PYTHON.format(name=name, bootstrap=bootstrap)
        _write_python_scripts(folder)
        _write_bash_in_place_of_sh(folder)
        _write_git_script(folder)
        _write_flock_script(folder)
        _write_running_scripts(folder)
        bash_code += _bash_code_to_enter_folders(folder)
        if not landlock.is_available():
            bash_code += _bash_code_to_keep_files(folder)
            _write_guarding_scripts(folder, areas)
    if not with_overlay or os.geteuid():  # Without privileges, the real `mv` copies a folder.
        bash_code += _bash_code_to_come_first(folder)
    if sh_code:
        _write_sh_script(folder, sh_code)
    if bash_code:
        users = f'"${{{USERS_BASH_VARIABLE}-}}"'
        script = Path(folder, BASH_START_FILE)
        script.write_text(f"if [[ -f {users} ]]; then . {users}; fi\n{bash_code}")
        variables |= {"BASH_ENV": str(script), USERS_BASH_VARIABLE: os.environ.get("BASH_ENV", "")}
    return variables
