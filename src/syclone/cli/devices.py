"""`syclone devices`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from syclone.devices.discovery.report import DeviceReport


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
) -> None:
    """Probe every device, and report why any of them cannot be used."""
    from syclone.devices.discovery.report import list_device_reports

    if as_json:
        print(json.dumps([asdict(report) for report in list_device_reports()], indent=2))
        return
    for report in list_device_reports():
        print(f"{report.id or '-':<10}{report.name}: {'usable' if report.usable else 'not usable'}")
        for label, value in _format_fields(report):
            if value:
                print(f"{'':<10}{label:<14}{value}", flush=True)


def _format_fields(report: "DeviceReport") -> list[tuple[str, str | None]]:
    sizes = (("total", report.total_memory), ("free", report.free_memory))
    memory = [f"{size / 2**30:.1f} GiB {label}" for label, size in sizes if size]
    if report.unified_memory is not None:
        memory.append("unified" if report.unified_memory else "dedicated")
    return [
        ("architecture", report.architecture),
        ("driver", report.driver),
        ("memory", ", ".join(memory)),
        ("sub-groups", ", ".join(map(str, report.subgroups or ()))),
        ("matmul", report.matmul),
        *(("without", f"{path}: {reason}") for path, reason in (report.failed_paths or {}).items()),
        ("cause", report.reason),
        ("cure", report.cure),
    ]
