"""Joins the code and the constants of an ELF object into bytes that run at any address."""

from __future__ import annotations

import struct
from typing import NamedTuple

_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))
_PROGBITS, _RELA = 1, 4
_ALLOCATED, _EXECUTABLE = 2, 4
_X86_64_PC32 = 2
_AARCH64_PAGE, _AARCH64_PAGE_OFFSETS = 275, (277, 278, 284, 285, 286, 299)


class _Section(NamedTuple):
    """The header of one section of an ELF object."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def of(self, elf: bytes) -> bytes:
        return elf[self.offset : self.offset + self.size]


def link(elf: bytes) -> bytes:
    """Return the object's code followed by its constants. It must be placed at a multiple of 64."""
    (start,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    table = elf[start : start + count * _SECTION.size]
    sections = list(map(_Section._make, _SECTION.iter_unpack(table)))
    text, places = bytearray(), {}
    for number, section in sorted(enumerate(sections), key=lambda s: not s[1].flags & _EXECUTABLE):
        if section.type == _PROGBITS and section.flags & _ALLOCATED:
            text += bytes(-len(text) % max(section.alignment, 1))
            places[number] = len(text)
            text += section.of(elf)
    for section in sections:
        if section.type == _RELA and section.info in places:
            symbols = list(_SYMBOL.iter_unpack(sections[section.link].of(elf)))
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(section.of(elf)):
                *_, home, value, _ = symbols[symbol]
                if home not in places:
                    raise RuntimeError("a generated kernel calls a library, which workers lack")
                place = places[section.info] + offset
                _relocate(text, place, kind, places[home] + value + addend - place)
    return bytes(text)


def _relocate(text: bytearray, place: int, kind: int, distance: int) -> None:
    """Patch the instruction at ``place`` to refer to what lies ``distance`` bytes from it."""
    (word,) = struct.unpack_from("<I", text, place)
    if kind == _X86_64_PC32:
        word = distance % 2**32
    elif kind == _AARCH64_PAGE:  # ADRP becomes ADR, which gives an address rather than its page.
        word = word & 0x7FFFFFFF | (distance >> 2) % 2**19 << 5 | distance % 4 << 29
    elif kind not in _AARCH64_PAGE_OFFSETS:  # After ADR, offsets within the page must stay 0.
        raise RuntimeError(f"a generated kernel has the unknown relocation {kind}")
    struct.pack_into("<I", text, place, word)
