"""Write agentcelld/kernel/syscall_table.py from a tree of Linux UAPI headers.

    python scripts/syscall_tables.py --version 7.2 x86_64=DIR i386=DIR aarch64=DIR arm=DIR

Each DIR holds that architecture's asm/ folder, as `make headers_install` leaves it.
"""

import argparse
import re
from pathlib import Path

TARGET = Path(__file__).parent.parent / "agentcelld/kernel/syscall_table.py"
HEADERS = {"x86_64": "unistd_64.h", "i386": "unistd_32.h", "aarch64": "unistd_64.h", "arm": "unistd-eabi.h"}
ARM_PRIVATE_BASE = 0x0F0000


def read_numbers(abi: str, include: Path) -> dict[str, int]:
    header = (include / "asm" / HEADERS[abi]).read_text()
    found = re.findall(r"^#define __NR_(\w+)\s+(?:\(__NR_SYSCALL_BASE \+ )?(\d+)\)?$", header, re.M)
    private = re.findall(r"__ARM_NR_(\w+)\s+\(__ARM_NR_BASE\+(\d+)\)", (include / "asm/unistd.h").read_text())
    return {name: int(number) for name, number in found} | {name: ARM_PRIVATE_BASE + int(at) for name, at in private}


def render(version: str, tables: dict[str, dict[str, int]]) -> str:
    lines = [f'"""System call numbers of Linux {version}. Written by scripts/syscall_tables.py."""', ""]
    lines += ["# fmt: off", "NUMBERS: dict[str, dict[str, int]] = {"]
    for machine, numbers in tables.items():
        lines += [f'    "{machine}": {{', " " * 7]
        for name in sorted(numbers, key=numbers.__getitem__):
            entry = f' "{name}": {numbers[name]},'
            if len(lines[-1] + entry) > 110:
                lines.append(" " * 7)
            lines[-1] += entry
        lines.append("    },")
    return "\n".join([*lines, "}", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--version", required=True, help="the kernel version of the headers")
    parser.add_argument("trees", nargs="+", metavar="MACHINE=INCLUDE_DIR")
    arguments = parser.parse_args()
    trees = dict(tree.split("=", 1) for tree in arguments.trees)
    tables = {machine: read_numbers(machine, Path(include)) for machine, include in trees.items()}
    TARGET.write_text(render(arguments.version, tables))


if __name__ == "__main__":
    main()
