"""Compile LLVM IR to object code with llvmlite, and load it into this process."""

import functools
import os
import threading

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

_LOCK = threading.RLock()
"""Execution engines and target machines are not thread-safe."""
if hasattr(os, "register_at_fork"):  # The thread that holds the lock would not exist in the child.
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


def get_version() -> str:
    return "LLVM " + ".".join(map(str, llvm.llvm_version_info))


@functools.cache
def get_host_target() -> tuple[str, str, frozenset[str]]:
    """Return the triple of this process, and the name and features of the host CPU."""
    features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    if __cpu_features__.get("ASIMDDP"):  # Unlike NumPy, LLVM does not detect Arm's dotprod.
        features.add("dotprod")
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), frozenset(features)


def compile_object(source: str, arch: str) -> bytes:
    """`arch` is a triple, a CPU name and the CPU's features, separated by spaces."""
    with _LOCK:
        return bytes(_get_machine(arch).emit_object(_optimize_module(source, arch)))


def compile_assembly(source: str, arch: str) -> str:
    with _LOCK:
        return str(_get_machine(arch).emit_assembly(_optimize_module(source, arch)))


def load_object(code: bytes, *names: str) -> list[int]:
    """Load an object file for the rest of the process. Return the addresses of `names`."""
    with _LOCK:
        # Each object needs its own engine, as specializations of a kernel share a symbol name.
        # llvmlite's memory manager keeps code and constants adjacent, which the small code model
        # requires.
        machine = _create_machine(" ".join(get_host_target()[:2]))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = [engine.get_function_address(name) for name in names]
        engine.detach()
        return addresses


def _create_machine(arch: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, cpu_name, *features = arch.split()
    # A virtual machine may hide features that the CPU name implies.
    disabled = (
        set(llvm.get_host_cpu_features()) - set(features)
        if features and triple == get_host_target()[0]
        else ()
    )
    flags = [f"-{name}" for name in sorted(disabled)] + [f"+{name}" for name in features]
    # The COFF loader aborts on instructions with both a constant operand and an immediate.
    triple += "-elf" * ("windows" in triple)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu_name, ",".join(flags), opt=2, reloc="pic", codemodel="small", jit=True
    )


_get_machine = functools.cache(_create_machine)


def _optimize_module(source: str, arch: str) -> llvm.ModuleRef:
    if "windows" in arch:
        # The loader stores the stack probe's address in a writable section, but reserves none.
        source += "\n@padding = global i64 1"
    machine, module = _get_machine(arch), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are already unrolled and vectorized.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module
