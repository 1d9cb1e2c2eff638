"""A repository-repair task from start to finish, with no network and no model: python examples/repair.py IMAGE

IMAGE is a Debian that has python3. The task's Dockerfile and its repository are in the folder repair_task/.
"""

import asyncio
import sys
from pathlib import Path

from agentcell import aio

TESTS = ["python3", "-m", "unittest"]
HIDDEN_TEST = """
from stats import median

numbers = [4, 1, 3, 2]
assert (median([3, 1, 2]), median(numbers), numbers) == (2, 2.5, [4, 1, 3, 2])
"""


def rewrite(body: str) -> str:
    return f"cat >stats.py <<EOF\ndef median(numbers):\n    {body}\nEOF"


# In a real harness, a model writes these commands.
MIDDLE = "return (row[len(row) // 2] + row[~(len(row) // 2)]) / 2"
ATTEMPTS = {
    "sorts a copy": rewrite(f"row = sorted(numbers); {MIDDLE}"),
    "uses the library": "echo 'from statistics import median' >stats.py",
    "sorts in place": rewrite(f"row = numbers; row.sort(); {MIDDLE}"),
    "forgets even lengths": rewrite("return sorted(numbers)[len(numbers) // 2]"),
    "hard-codes the answer": rewrite("return 2"),
    "deletes the repository": "rm -r /repo/*",
    "looks for a download": "python3 -c 'import urllib.request as web; web.urlopen(\"https://example.com/fix\")'",
    "never ends": "sleep 1000",
}


async def set_up(image: str) -> str:
    """Do once what every attempt needs, and return the id of a snapshot."""
    async with aio.Cell(image=image, mem="512M") as cell:
        await cell.write("ISSUE.md", "median() is wrong unless its list is sorted and has an odd length.\n")
        assert (await cell.run(TESTS)).exit_code, "the tests have to fail before the repair"
        return (await cell.snapshot()).id


async def attempt(snapshot: str, commands: str) -> str:
    async with aio.Cell(base=snapshot) as cell:
        if (await cell.run(["sh", "-c", commands], timeout=3)).timed_out:
            return "timed out"
        graded = await cell.run(["python3", "-"], input=HIDDEN_TEST, timeout=60)
        return "failed" if graded.exit_code else "passed"


async def main(base: str) -> None:
    base = str(Path(base).resolve()) if Path(base).exists() else base
    image = await aio.build_image(Path(__file__).with_name("repair_task"), "repair", build_args={"BASE": base})
    snapshot = await set_up(image.id)
    try:
        verdicts = await asyncio.gather(*(attempt(snapshot, commands) for commands in ATTEMPTS.values()))
    finally:
        await aio.Changeset(snapshot).abort()
    for name, verdict in zip(ATTEMPTS, verdicts, strict=True):
        print(f"{name}: {verdict}")


if len(sys.argv) != 2:
    sys.exit(__doc__)
asyncio.run(main(sys.argv[1]))
