"""A tiny static executable that makes a list of calls, so that kernels can run without Python.

It maps its standard input at ``BASE`` with only the first ``SCRIPT_BYTES`` accessible. The first
word there receives the address of a fault. The calls start at ``CALLS``. Each is a function's
address, which its result replaces, and seven arguments. The last call has to exit.
"""

import mmap
import struct
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from trilane.workers.compute.native.linker import link

BASE, SIZE, SCRIPT_BYTES = 0x20_0000_0000, 1 << 28, 1 << 20
CALLS = BASE + 64

_LOADED = 0x40_0000
SYSTEM_CALL, ON_FAULT, _START = _LOADED + 0x100, _LOADED + 0x200, _LOADED + 0x400
"""``SYSTEM_CALL`` takes six arguments and then the call's number. ``ON_FAULT`` handles a signal by
exiting with its number."""
_MAP_FIXED = 0x10


class Abi(NamedTuple):
    elf_machine: int
    system_call: bytes
    """It is in machine code, since llvmlite has an assembler only for the host."""
    mmap: int
    mprotect: int
    sigaction: int
    exit: int


ABIS = {
    # mov rax, [rsp + 8]; mov r10, rcx; syscall; ret
    "x86_64": Abi(62, bytes.fromhex("488b442408 4989ca 0f05 c3"), 9, 10, 13, 231),
    # mov x8, x6; svc 0; ret
    "aarch64": Abi(183, bytes.fromhex("e80306aa 010000d4 c0035fd6"), 222, 226, 134, 94),
}


def _system_call(number, *arguments):
    words = ", ".join(f"i64 {word}" for word in (*(*arguments, *[0] * 6)[:6], number))
    return f"call i64 inttoptr (i64 {SYSTEM_CALL} to ptr)({words})"


def _start(abi):
    return f"""
        define void @start() nounwind "stackrealign" {{
        entry:
            {_system_call(abi.mmap, BASE, SIZE, 0, mmap.MAP_SHARED | _MAP_FIXED)}
            {_system_call(abi.mprotect, BASE, SCRIPT_BYTES, mmap.PROT_READ | mmap.PROT_WRITE)}
            br label %turn
        turn:
            %record = phi ptr [inttoptr (i64 {CALLS} to ptr), %entry], [%next, %turn]
            %function = load ptr, ptr %record
            {" ".join(f"%at{i} = getelementptr i64, ptr %record, i64 {i + 1}" for i in range(7))}
            {" ".join(f"%word{i} = load i64, ptr %at{i}" for i in range(7))}
            %result = call i64 %function({", ".join(f"i64 %word{i}" for i in range(7))})
            store i64 %result, ptr %record
            %next = getelementptr i64, ptr %record, i64 8
            br label %turn
        }}"""


def _on_fault(abi):
    return f"""
        define void @on_fault(i32 %signal, ptr %information) nounwind {{
            %field = getelementptr i64, ptr %information, i64 2
            %address = load i64, ptr %field
            store i64 %address, ptr inttoptr (i64 {BASE} to ptr)
            %number = zext i32 %signal to i64
            {_system_call(abi.exit, "%number")}
            unreachable
        }}"""


@cache
def executable(machine):
    """The bytes of the ELF file, which is one segment that includes its headers."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    compiler = llvm.Target.from_triple(f"{machine}-unknown-linux-gnu").create_target_machine()
    abi, body = ABIS[machine], b""
    handler, start = (
        link(compiler.emit_object(llvm.parse_assembly(write(abi)))) for write in (_on_fault, _start)
    )
    for address, code in ((SYSTEM_CALL, abi.system_call), (ON_FAULT, handler), (_START, start)):
        body = body.ljust(address - _LOADED, b"\0") + code
    headers = b"\x7fELF\2\1\1".ljust(16, b"\0")
    headers += struct.pack(
        "<HHIQQQI6H", 2, abi.elf_machine, 1, _START, 64, 0, 0, 64, 56, 1, 0, 0, 0
    )
    headers += struct.pack("<II6Q", 1, 5, 0, _LOADED, _LOADED, len(body), len(body), 1 << 16)
    return headers + body[len(headers) :]
