"""oneDNN's matmul on a SYCL queue, through its C API."""

import ctypes
import functools
import weakref
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

from syclone.devices.arguments import to_c_value
from syclone.devices.gemm import SCALE_GROUP_SIZE, Gemm
from syclone.devices.oneapi.loader import IS_WINDOWS
from syclone.devices.runtime import Call
from syclone.errors import DeviceError
from syclone.utils.wheels import find_wheel_file

CONSTANTS = {
    "dnnl_f16": 1,
    "dnnl_f32": 3,
    "dnnl_s8": 5,
    "dnnl_s4": 11,
    "DNNL_ARG_SRC": 1,
    "DNNL_ARG_DST": 17,
    "DNNL_ARG_WEIGHTS": 33,
    "DNNL_ARG_ATTR_SCALES": 4096,
    "DNNL_MAX_NDIMS": 12,
    "dnnl_fpmath_mode_strict": 0,
    "dnnl_fpmath_mode_f16": 2,
    "dnnl_query_impl_info_str": 8,
    "dnnl_sycl_interop_usm": 0,
    "dnnl_unimplemented": 3,
}
"""Keyed by their names in oneDNN's headers."""
_F16, _F32, _WEIGHTS = (CONSTANTS[name] for name in ("dnnl_f16", "dnnl_f32", "DNNL_ARG_WEIGHTS"))
_ROLES = (
    *(CONSTANTS["DNNL_ARG_SRC"], _WEIGHTS, CONSTANTS["DNNL_ARG_DST"]),
    CONSTANTS["DNNL_ARG_ATTR_SCALES"] | _WEIGHTS,
)
_BOTH_AXES = 0b11
_Dims = c_int64 * CONSTANTS["DNNL_MAX_NDIMS"]


class _Shape(NamedTuple):
    """A `Gemm` without its buffers."""

    m: int
    n: int
    k: int
    stride: int
    half: bool
    half_out: bool = False
    batch: int = 1
    bits: int = 0

    @classmethod
    def from_gemm(cls, gemm: Gemm) -> "_Shape":
        return cls(*(getattr(gemm, name) for name in cls._fields))


class _Implementation(NamedTuple):
    """The primitive descriptor of a matmul, and the memory descriptor for each of `_ROLES`."""

    primitive_desc: "_Object"
    layouts: list["_Object"]


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class _UnimplementedError(DeviceError):
    pass


def open_onednn(queue: Any) -> "OneDnn | None":
    """Return the library for a dpctl queue, or None if it is not installed."""
    path = find_wheel_file(
        *(("onednn-devel", "dnnl.dll") if IS_WINDOWS else ("onednn", "libdnnl.so.3"))
    )
    return OneDnn(str(path), queue) if path else None


class _Object:
    """A oneDNN handle. It keeps alive the objects that it was made from."""

    def __init__(self, library: ctypes.CDLL, kind: str, create: str, *args: Any) -> None:
        self._as_parameter_ = handle = c_void_p()
        _check_status(getattr(library, f"dnnl_{create}")(byref(handle), *args), create)
        destroy = getattr(library, f"dnnl_{kind}_destroy")
        weakref.finalize(self, lambda _keep_alive: destroy(handle), args).atexit = False


def _check_status(status: int, name: str) -> None:
    if status:
        error = _UnimplementedError if status == CONSTANTS["dnnl_unimplemented"] else DeviceError
        raise error(f"oneDNN failed with status {status} in dnnl_{name}")


class OneDnn:
    """Loads the library on first use, so that a device can run without a broken one."""

    name = "onednn"

    def __init__(self, path: str, queue: Any) -> None:
        self._path, self._queue = path, queue
        self._implementations: dict[_Shape, _Implementation | None] = {}
        self._primitives: dict[_Shape, _Object] = {}
        self.accepts_reference = False
        """Whether to accept oneDNN's reference implementation, which is very slow."""

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL(self._path)

    @functools.cached_property
    def _engine(self) -> _Object:
        owners = (self._queue.sycl_device, self._queue.sycl_context)
        references = [c_void_p(owner.addressof_ref()) for owner in owners]
        return self._create_object("engine", "sycl_interop_engine_create", *references)

    @functools.cached_property
    def _stream(self) -> _Object:
        reference = c_void_p(self._queue.addressof_ref())
        return self._create_object("stream", "sycl_interop_stream_create", self._engine, reference)

    def _create_object(self, kind: str, create: str, *args: Any) -> _Object:
        return _Object(self._library, kind, create, *args)

    @functools.cached_property
    def half(self) -> bool:
        # fp16 is no faster on a CPU, if it is supported at all.
        return self._queue.sycl_device.is_gpu and bool(
            self._find_implementation(_Shape(64, 64, 64, 64, True))
        )

    def supports_gemm(self, gemm: Gemm) -> bool:
        return bool(self._find_implementation(_Shape.from_gemm(gemm)))

    def bind_gemm(self, gemm: Gemm) -> Call:
        shape = _Shape.from_gemm(gemm)
        implementation = self._find_implementation(shape)
        assert implementation
        if shape not in self._primitives:
            self._primitives[shape] = self._create_object(
                "primitive", "primitive_create", implementation.primitive_desc
            )
        buffers = [gemm.a, gemm.b, gemm.out, *([gemm.scales] if gemm.scales else [])]
        storage = self._engine, CONSTANTS["dnnl_sycl_interop_usm"]
        memories = [
            self._create_object(
                "memory", "sycl_interop_memory_create", layout, *storage, to_c_value(buffer)
            )
            for layout, buffer in zip(implementation.layouts, buffers, strict=True)
        ]
        roles = zip(_ROLES, memories, strict=False)
        table = (_Argument * len(memories))(*(_Argument(r, m._as_parameter_) for r, m in roles))
        execute, primitive = self._library.dnnl_primitive_execute, self._primitives[shape]

        def enqueue_gemm(_keep_alive: list[_Object] = memories) -> None:
            _check_status(execute(primitive, self._stream, len(table), table), "primitive_execute")

        return enqueue_gemm

    def _find_implementation(self, shape: _Shape) -> _Implementation | None:
        if shape not in self._implementations:
            try:
                implementation = self._create_implementation(shape)
            except _UnimplementedError:
                self._implementations[shape] = None
            else:
                self._implementations[shape] = (
                    implementation if self._is_optimized(implementation) else None
                )
        return self._implementations[shape]

    def _create_implementation(self, shape: _Shape) -> _Implementation:
        m, n, k, stride, half, half_out, batch, bits = shape
        data_type, rank = _F16 if half else _F32, 3 if batch > 1 else 2
        matrices = [
            ((batch, m, k), data_type, (m * k, k, 1)),
            ((batch, k, n), CONSTANTS[f"dnnl_s{bits}"] if bits else data_type, (n * k, 1, k)),
            ((batch, m, n), _F16 if half_out else _F32, (m * stride, stride, 1)),
            *[((1, k // SCALE_GROUP_SIZE, n), _F16, (0, n, 1))] * bool(bits),
        ]
        layouts = [
            self._create_object(
                "memory_desc",
                "memory_desc_create_with_strides",
                *(rank, _Dims(*sizes[-rank:]), element, _Dims(*strides[-rank:])),
            )
            for sizes, element, strides in matrices
        ]
        a, b, out = layouts[:3]
        arguments = self._engine, a, b, None, out, self._create_attributes(shape)
        return _Implementation(
            self._create_object("primitive_desc", "matmul_primitive_desc_create", *arguments),
            layouts,
        )

    def _create_attributes(self, shape: _Shape) -> _Object:
        """Integer weights are converted to the activations' type, never the reverse."""
        attributes = self._create_object("primitive_attr", "primitive_attr_create")
        mode = CONSTANTS["dnnl_fpmath_mode_f16" if shape.half else "dnnl_fpmath_mode_strict"]
        self._call_library(
            "primitive_attr_set_fpmath_mode_v2", attributes, mode, int(shape.bits > 0)
        )
        if shape.bits:
            groups = _BOTH_AXES, 2, _Dims(SCALE_GROUP_SIZE, 1)
            self._call_library("primitive_attr_set_scales", attributes, _WEIGHTS, *groups, _F16)
        return attributes

    def _is_optimized(self, implementation: _Implementation) -> bool:
        name, query = c_char_p(), CONSTANTS["dnnl_query_impl_info_str"]
        self._call_library(
            "primitive_desc_query", implementation.primitive_desc, query, 0, byref(name)
        )
        return self.accepts_reference or b"ref" not in (name.value or b"")

    def _call_library(self, name: str, *args: Any) -> None:
        _check_status(getattr(self._library, f"dnnl_{name}")(*args), name)
