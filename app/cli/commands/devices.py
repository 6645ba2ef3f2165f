"""``trilane devices``: list what the daemon can run models on."""

from __future__ import annotations

import argparse

from msgspec.structs import asdict, astuple

from trilane.cli.connecting import connect_or_embed
from trilane.cli.render.tables import print_json, print_table
from trilane.runtime.reports import Device, Performance
from trilane.runtime.text import plain

_LABELS = "device", "status", "type", "version", "reads"


def main(arguments: argparse.Namespace) -> int:
    with connect_or_embed(arguments, cores=1) as client:
        devices = client.devices()
    if arguments.json:
        print_json(devices)
        return 0
    headers = [*_LABELS, "boot ms", *Performance.__struct_fields__]
    print_table(headers, map(_row, devices), labels=len(_LABELS))
    print("\nThe last three columns are each device's declared time, where the core takes 1.")
    for device in devices:
        if device.gflops:
            rates = ", ".join(
                f"{rate:.0f} in {kind}" for kind, rate in asdict(device.gflops).items()
            )
            print(f"{device.name}: measured GFLOP/s on one core: {rates}.")
        if device.slots:
            print(plain(f"{device.name}: {_as_accelerator(device)}"))
        if device.custom_operators:
            print(plain(f"{device.name}: custom operators {', '.join(device.custom_operators)}."))
        if device.detail:
            print(plain(f"{device.name}: {device.detail}"))
    return 0


def _as_accelerator(device: Device) -> str:
    slots = f"{device.slots} slot{'' if device.slots == 1 else 's'}"
    provider = f", on {device.provider}" if device.provider else ""
    choice = "tries it first" if device.auto else "does not choose it"
    return f'an accelerator with {slots}{provider}. device="auto" {choice}.'


def _row(device: Device) -> list[object]:
    times = (
        [f"{x:g}" for x in astuple(device.relative_time)] if device.relative_time else [None] * 3
    )
    reads = ", ".join(device.formats) if device.formats else device.type and "any"
    return [device.name, device.status, device.type, device.version, reads, device.boot_ms, *times]
