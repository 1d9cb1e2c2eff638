"""The classic BPF that seccomp runs: its verdicts and opcodes, and what a program says of a call."""

import struct

ALLOW, NOTIFY, KILL = 0x7FFF0000, 0x7FC00000, 0x80000000
EQUALS, AT_LEAST, ANY_BIT = 0x15, 0x35, 0x45
LOAD, JUMP, RETURN = 0x20, 0x05, 0x06
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7, "i386": 0x40000003, "arm": 0x40000028}
ABIS = {architecture: abi for abi, architecture in ARCHITECTURES.items()}


def evaluate(program: bytes, abi: str, number: int, arguments: tuple[int, ...]) -> int:
    """The verdict that the kernel gives for a call under a program of these opcodes."""
    data = struct.pack("<iI8x6Q", number, ARCHITECTURES[abi], *arguments)
    at = loaded = 0
    while True:
        code, then, otherwise, value = struct.unpack_from("<HBBI", program, 8 * at)
        if code == RETURN:
            return int(value)
        if code == LOAD:
            loaded = int.from_bytes(data[value : value + 4], "little")
        elif code == JUMP:
            at += value
        else:
            at += (
                then
                if {EQUALS: loaded == value, AT_LEAST: loaded >= value, ANY_BIT: loaded & value}[code]
                else otherwise
            )
        at += 1
