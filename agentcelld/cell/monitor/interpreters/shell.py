"""A shell that keeps its state.

The shell is interactive, since only then does it outlive an error or drop a busy loop at SIGINT. Each step is a file
that it sources, which keeps it from talking of jobs as it would to a person. Its own streams are the monitor's, and the
step's are redirections that it undoes afterwards.

Nothing keeps a shell from `exit`, `exec` or SIGKILL. So it writes its state to a file as a script, which its successor
sources: when it exits, when it has been idle for a moment, and before a step that looks as if it might end it unawares.
The monitor never reads that file.
"""

import os
import re
import time

from agentcelld.cell.monitor.interpreters.interpreter import INTERRUPT, SIGINT, Interpreter
from agentcelld.cell.monitor.interpreters.process import FIRST_FD, InterpreterProcess
from agentcelld.cell.monitor.interpreters.steps import RunningStep
from agentcelld.kernel import procfs
from agentcelld.protocol.messages import Result
from agentcelld.protocol.params import as_bytes

_INPUT, _STEP, _STATE, _FIRST_LANE = range(FIRST_FD, FIRST_FD + 4)
_LANES = 6
_SAVE_AFTER = 0.05
_ASK_AGAIN_AFTER = 0.02
_LONGEST_REPORT = 64
_MAY_END_IT = re.compile(rb"\b(?:exec|trap|p?kill|killall|ulimit)\b")

_HAS_ITS_FDS = " && ".join(f"[ -e /proc/self/fd/{fd} ]" for fd in range(FIRST_FD, _FIRST_LANE + 2 * _LANES))
_ALL_NAMES = " ".join(f'"${{!{first}@}}"' for first in "_ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz")
# bash lists its own variables too, and some of those must not be set.
_SETUP = rf"""
if [ -n "${{BASH_VERSION-}}" ]; then
  set +H +o history; unset HISTFILE MAILCHECK
  _agentcell_state() {{
    builtin declare -p IFS
    builtin local IFS=$' \t\n' _agentcell_name
    builtin printf 'builtin cd -- %q\n' "${{PWD-.}}"
    for _agentcell_name in {_ALL_NAMES}; do
      case $_agentcell_name in
        BASH_ENV) builtin declare -p BASH_ENV;;
        _|_agentcell_name|IFS|BASH|BASH_*|BASHOPTS|BASHPID|COMP_WORDBREAKS|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS) ;;
        HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID) ;;
        *) builtin declare -p "$_agentcell_name";;
      esac
    done
    builtin shopt -p; builtin echo 'shopt -s extglob'; builtin declare -f; builtin shopt -p extglob; builtin alias -p
  }}
else
  _agentcell_state() {{
    set; export -p; command echo 'cd -- "$PWD"'
  }}
  # sh cannot list its functions for a successor, so `exit` only drops the step, unless it is in a subshell.
  _agentcell_exit() {{
    set -- "${{1-$?}}"
    IFS=' ' read -r _agentcell_pid _agentcell_rest </proc/self/stat
    [ "$_agentcell_pid" = $$ ] || \exit "$1"
    _agentcell_code=$(($1 & 255)); trap - INT; command kill -INT $$
  }}
  alias exit=_agentcell_exit
fi
_agentcell_save() {{
  {{ _agentcell_state; command printf 'umask '; umask; set +o; }} >|/proc/self/fd/{_STATE} 2>/dev/null || :
  return "$1"
}}
_agentcell() {{
  command printf '\n%s %s\n' "${{2-}}" "${{_agentcell_code:-$1}}"
  case ${{_agentcell_code-}} in ?*) set -- "$_agentcell_code"; unset _agentcell_code;; esac
  return "$1"
}}
_agentcell_check() {{
  {_HAS_ITS_FDS} || \exit "$1"
  return "$1"
}}
exec 2>/dev/null
""".encode()
_TRAPS = rf"""
trap '{{ _agentcell_save $? && :; }} 2>/dev/null' EXIT
trap '{{ trap - INT; command kill -INT $$; }} 2>/dev/null' {INTERRUPT}
""".encode()
# What the cell's environment has, and an earlier shell had unset, must not come back. A failed `exec` has dash
# save that it is not interactive.
_RESTORE = b"unset %b\ncommand . /proc/self/fd/%d >/dev/null; case $- in *i*) ;; *) set -i;; esac\n"
_SAVE = b"_agentcell_save $?&&:\n"
_CHECK = b"_agentcell_check $?&&:\n"
_NAME = re.compile(rb"[A-Za-z_][A-Za-z0-9_]*(?==)")


class Shell(Interpreter):
    programs = ("bash", "sh")
    file_count = 2
    lanes = _LANES

    _is_bash = False
    _is_saved = True
    _token = b""
    _count = _status = 0

    def _arguments(self, program: bytes) -> list[str]:
        self._is_bash = os.path.basename(program).startswith(b"bash")
        return ["--norc", "--noprofile", "--noediting", "+m", "-i"] if self._is_bash else ["+m", "-i"]

    def _greet(self, process: InterpreterProcess) -> None:
        restore = b""
        if os.fstat(self._files[1]).st_size:
            names = [found[0] for found in map(_NAME.match, process.tree.launch.environment) if found]
            restore = _RESTORE % (b" ".join(name for name in names if name not in (b"PWD", b"SHLVL")), _STATE)
        self._write_step(_SETUP)
        self._count = int.from_bytes(os.urandom(3))
        process.send(
            b". /proc/self/fd/%d\n%b%b_agentcell %d&&:\n%b"
            % (_STEP, restore, _TRAPS, self._status, self._ask_for_status())
        )

    def _write_step(self, code: bytes) -> None:
        os.pwrite(self._files[0], code, 0)
        os.ftruncate(self._files[0], len(code))

    def _ask_for_status(self) -> bytes:
        """Only the latest question's answer counts. `&&` hides the status from `set -e`, and leaves it in `$?`."""
        self._count += 1
        self._token = b"%x" % self._count
        return b"_agentcell $? %b&&:\n" % self._token

    def _send(self, process: InterpreterProcess, step: RunningStep) -> None:
        code, out = as_bytes(step.params.code), _FIRST_LANE + 2 * process.lane
        save, check = (b"" if self._is_saved else _SAVE, _CHECK) if _MAY_END_IT.search(code) else (b"", b"")
        try:
            self._write_step(code)
        except OSError as error:
            self.noted(f"The step could not be handed to the shell: {error.strerror}.")
            return self._finish(126)
        if self._is_bash:
            line = b"\\. /proc/self/fd/%d <&%d >&%d 2>&%d\n" % (_STEP, _INPUT, out, out + 1)
        else:  # Other shells cannot name a descriptor above 9, and drop what they have read ahead at SIGINT.
            line = b"command . /proc/self/fd/%d </dev/null >/proc/self/fd/%d 2>/proc/self/fd/%d\n"
            line %= (_STEP, out, out + 1)
            self._loop.set_alarm(_ASK_AGAIN_AFTER, self._ask_again)
        self._is_saved = False
        return process.send(save + line + check + self._ask_for_status())

    def _ask_again(self) -> None:
        if self._process and self._process.offspring and self.steps:
            self._process.send(b"_agentcell $? %b&&:\n" % self._token)
            self._loop.set_alarm(time.monotonic() - self.steps[0].began, self._ask_again)

    def _read_reports(self) -> None:
        *lines, rest = self._reports.split(b"\n")
        self._reports = rest[:_LONGEST_REPORT]
        for line in lines:
            token, _, status = line.partition(b" ")
            if token == self._token and token and len(status) <= 3 and status.isdigit():
                self._token = b""
                self._finish(int(status) & 255) if self._process and self._process.offspring else self._on_ready()

    def _signal(self, process: InterpreterProcess) -> None:
        """bash goes on after a SIGINT that its child has survived, so it first gets a signal that it has a trap for."""
        procfs.send_signal(process.tree.pid, SIGINT if self._interrupts % 4 == 2 else INTERRUPT)
        # The interrupt may come late, and take a line along.
        process.send(b"\n" + 2 * self._ask_for_status())

    def _complete(self, result: Result, step: RunningStep, has_died: bool) -> None:
        self._status = result.exit_code
        if has_died and result.signal:
            self.noted(self._on_idle_death())
        self._loop.cancel_alarm(self._ask_again)
        self._loop.set_alarm(_SAVE_AFTER, self._save)

    def _save(self) -> None:
        if self._process and self._process.offspring and not (self.steps or self._is_saved or self.is_closed):
            self._is_saved = True
            self._process.send(_SAVE)

    def _on_idle_death(self) -> str:
        return "The shell ended. A new one goes on from the state that it last saved."
