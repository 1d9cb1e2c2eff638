"""Grade submissions of known verdict, 8 at a time, and count the right verdicts: `verdicts.py [COUNT]`.

Every submission is under all the limits at once, as a judge would have it. Half run in a fresh cell, and half in open
cells that have graded others before.
"""

import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import agentcell

AT_A_TIME, PIDS, OUTPUT, FILE = 8, 16, 100_000, 200_000
LIMITS = {"timeout": 60, "cpu_time": 5, "output_limit": OUTPUT, "stack": "16M", "file_size": FILE}


class Submission(NamedTuple):
    argv: list[str]
    limit: str | None
    succeeds: bool = False
    limits: dict[str, Any] = {}  # noqa: RUF012


def submissions(program: str) -> list[Submission]:
    def c(kind: str, amount: int, status: int = 0) -> list[str]:
        return [program, kind, str(amount), str(status)]

    def python(code: str) -> list[str]:
        return ["python3", "-IS", "-c", code]

    def sh(line: str) -> list[str]:
        return ["sh", "-c", line]

    brief, short = {"cpu_time": 0.1}, {"timeout": 0.2}
    spin = shlex.join(c("spin", 40))
    programs = [
        Submission(c("spin", 0), None, True),
        Submission(c("spin", 0, 3), None),
        Submission(python("print(6 * 7)"), None, True),
        Submission(python("raise OSError(27, 'File too large')"), None),
        Submission(python("raise BlockingIOError(11, 'Resource temporarily unavailable')"), None),
        Submission(python("raise MemoryError"), None),
        *(Submission(c("raise", signal), None) for signal in (9, 11, 24, 25)),
        *(Submission(c("spin", 0, status), None) for status in (124, 137, 152, 153)),
        Submission(sh("kill -XFSZ $$"), None),
        Submission(c("sleep", 100), "timeout", limits=short),
        Submission(python("import time; time.sleep(100)"), "timeout", limits=short),
        Submission(c("spin", 100_000), "cpu_time", limits=brief),
        Submission(c("spin", 101), "cpu_time", limits=brief),
        Submission(c("spin", 50), None, True, brief),
        Submission(python("while True: pass"), "cpu_time", limits=brief),
        Submission(sh("while :; do :; done"), "cpu_time", limits=brief),
        Submission(sh(f"{spin}; {spin}; {spin}"), "cpu_time", limits=brief),
        Submission(sh(f"{spin} & {spin} & {spin} & sleep 100"), "cpu_time", limits=brief),
        Submission(c("hold", 72), "mem"),
        Submission(c("hold", 200), "mem"),
        Submission(c("hold", 52), None, True),
        Submission(c("hold", 52, 1), None),
        Submission(python("held = b'x' * (80 << 20)"), "mem"),
        Submission(python("held = b'x' * (40 << 20)"), None, True),
        Submission(c("print", OUTPUT), None, True),
        Submission(c("print", OUTPUT, 1), None),
        Submission(c("print", OUTPUT + 1), "output_limit"),
        Submission(python("while True: print('x' * 99)"), "output_limit"),
        Submission(sh("yes >&2"), "output_limit"),
        Submission(c("store", FILE), None, True),
        Submission(c("store", FILE, 1), None),
        Submission(c("store", FILE + 1), "file_size"),
        Submission(c("quietly-store", FILE + 1), "file_size"),
        Submission(python(f"with open('out', 'wb') as out: out.write(bytes({2 * FILE}))"), "file_size"),
        Submission(python(f"import os\ntry: open('out', 'w').truncate({2 * FILE})\nexcept OSError: pass"), None, True),
        Submission(sh("yes > out"), "file_size"),
        Submission(c("descend", 12_000), None, True),
        Submission(c("descend", 20_000), None),
        Submission(c("fork", PIDS - 2), None, True),
        Submission(c("fork", PIDS - 2, 1), None),
        Submission(c("fork", PIDS), "pids"),
        Submission(c("thread", PIDS - 2, 1), None),
        Submission(c("thread", PIDS), "pids"),
        Submission(python("import os, time\nwhile os.fork(): pass\ntime.sleep(100)"), "pids"),
        Submission(sh("while :; do sleep 100 & done"), "pids"),
        Submission(sh("for n in $(seq 30); do /bin/true; done; exit 1"), None),
    ]
    return programs + [one._replace(argv=sh(f"{shlex.join(one.argv)} || exit 1")) for one in programs]


def build(folder: Path) -> None:
    source = Path(__file__).with_name("submission.c")
    subprocess.run(["gcc", "-pthread", "-o", folder / "submission", source], check=True)
    folder.chmod(0o755)


def grade(count: int, folder: Path) -> list[str]:
    """Return a line for each wrong verdict. `folder` has the compiled program."""
    policy: dict[str, Any] = {"mem": "64M", "pids": PIDS, "ro": [folder]}
    found = agentcell.run(["sh", "-c", f"ls /mnt/*/submission {folder}/submission"], text=True, **policy)
    known = submissions(found.stdout.split()[0])
    random.Random(0).shuffle(known)

    def work(first: int) -> list[str]:
        wrong = []
        with agentcell.Cell(**policy) as cell:
            for number in range(first, count, AT_A_TIME):
                one, is_fresh = known[number % len(known)], (number + number // len(known)) % 2
                # Above its default, `max_output` makes the output travel through pipes.
                options: dict[str, Any] = LIMITS | one.limits | ({"max_output": None} if number % 3 == 0 else {})
                result = agentcell.run(one.argv, **options, **policy) if is_fresh else cell.run(one.argv, **options)
                if (result.limit, result.exit_code == 0) != (one.limit, one.succeeds):
                    got = f"{result.limit}, status {result.exit_code}, {result.cpu_ms:.0f} ms, {result.stderr[-80:]!r}"
                    wrong.append(f"{shlex.join(one.argv)}: expected {one.limit}, and got {got}")
                for job in () if is_fresh else cell.jobs():
                    cell.kill_job(job.id)
        return wrong

    with ThreadPoolExecutor(AT_A_TIME) as pool:
        return [line for lines in pool.map(work, range(AT_A_TIME)) for line in lines]


def main() -> int:
    from measure import private_daemon

    count, began = int(sys.argv[1]) if sys.argv[1:] else 5000, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, private_daemon():
        build(Path(folder))
        wrong, layers = grade(count, Path(folder)), agentcell.run(["true"]).layers
    for line, times in Counter(wrong).most_common():
        print(f"{times} x {line}")
    print(f"{count - len(wrong)} of {count} verdicts are right ({', '.join(layers)}; {time.monotonic() - began:.0f} s)")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
