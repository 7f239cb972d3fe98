"""`syclone compile`."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from syclone.cli import options
from syclone.errors import InputError


def compile(
    model: options.Model,
    target: Annotated[str, typer.Option(help="Such as sm_80, gfx90a, acm-g10 or bmg-g21.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")],
    matmul: options.Matmul = None,
) -> None:
    """Export a model's kernels for a GPU that need not be present.

    Writes source, and binaries if a compiler is installed. The probe's kernels go to DIR/probe.
    """
    from syclone.devices.backends.compile_only import (
        create_compile_only_device,
        get_collected_launches,
        get_offline_toolchain,
    )
    from syclone.devices.compilers.offline import NoCompilerError
    from syclone.devices.host import count_usable_cores
    from syclone.probe.checks import build_checks, record_checks
    from syclone.tools.export_kernels import collect_kernels

    device = create_compile_only_device(target).with_matmul(matmul)
    probe_device = create_compile_only_device(target)
    collect_kernels(model, device)
    record_checks(probe_device, build_checks(probe_device))
    toolchain, sources = get_offline_toolchain(device), {}
    build_options: dict[Path, tuple[str, ...]] = {}
    for directory, collector in ((out, device), (out / "probe", probe_device)):
        for launch in get_collected_launches(collector).values():
            function = device.translate_launch(launch)
            text = toolchain.generate_source(function)
            digest = hashlib.sha256(text.encode()).hexdigest()[:8]
            path = directory / f"{launch.kernel.name}-{digest}{toolchain.source_suffix}"
            sources[path] = text
            build_options[path] = tuple(toolchain.get_build_options(function).split())

    def compile_source(source: Path) -> Path:
        binary = source.with_suffix(toolchain.binary_suffix)
        toolchain.compile_file(source, binary, device.target, build_options[source])
        return binary

    try:
        (out / "probe").mkdir(parents=True, exist_ok=True)
        for source, text in sources.items():
            source.write_text(text, encoding="utf-8")
            print(source)
        with ThreadPoolExecutor(count_usable_cores()) as pool:
            for binary in pool.map(compile_source, sources):
                print(binary)
    except NoCompilerError as error:
        print(f"only the source is written, as {error}", file=sys.stderr)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
