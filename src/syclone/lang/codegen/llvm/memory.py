"""Loads and stores for all lanes at once, vectorized as far as the index pattern allows."""

from collections.abc import Sequence
from dataclasses import dataclass

from syclone.lang.codegen.llvm.ir_builder import ELEMENT_BITS, Register, concatenate_vectors
from syclone.lang.codegen.llvm.lane_analysis import LanePattern

_CACHE_LINE_BYTES = 64
_PREFETCH_DISTANCE_BYTES = 2048
"""Prefetch distance of streaming loads. The hardware prefetcher's distance is too short."""


@dataclass(frozen=True)
class VectorAccess:
    """A memory access in which each lane in `mask` starts at its own element of `indices`."""

    base_pointer: Register
    element: str
    indices: Register
    first: Register | None
    """The first lane's index, if the other lanes' are at the known offsets `steps` from it."""
    steps: Sequence[int]
    mask: Register | None

    def load_elements(self, width: int) -> list[Register]:
        """Load `width` elements per lane. For a uniform index, the results are scalars."""
        code, lanes, steps = self.base_pointer.builder, self.indices.count, self.steps
        if self.first and not any(steps):
            return [self._get_pointer(i).emit_load(self.element) for i in range(width)]
        span = max(steps) + width if self.first and min(steps) == 0 else 0
        if self.mask and self._is_contiguous(width):
            combined = code.make_constant(self.element, 0).broadcast_to(span)
            mask = self._expand_mask(width)
            name = f"llvm.masked.load.{combined.mangled_type}.p0"
            combined = code.emit_call(
                name, self.element, span, self._get_pointer(0), mask, combined
            )
        elif not self.mask and 0 < span <= lanes * width:
            combined = self._get_pointer(0).emit_load(self.element, span)
        else:  # Inactive lanes read the start of the array.
            pointers = self._get_lane_pointers(self.mask)
            combined = concatenate_vectors(
                [pointer.emit_load(self.element, width) for pointer in pointers]
            )
            steps = range(0, lanes * width, width)
        if width == 4 and lanes % 4 == 0:
            return _transpose_quads(
                [combined.shuffle_vector(_expand_quads(steps[i::4])) for i in range(4)]
            )
        return [combined.shuffle_vector([step + i for step in steps]) for i in range(width)]

    def store_elements(self, values: Sequence[Register]) -> None:
        lanes, width = self.indices.count, len(values)
        if self.first and not any(self.steps) and not any(x.count for x in values):
            for i, value in enumerate(values):
                self._get_pointer(i).emit_store(value)
            return
        values = [value.broadcast_to(lanes) for value in values]
        lane_elements = [[i * lanes + lane for i in range(width)] for lane in range(lanes)]
        if width == 4 and lanes % 4 == 0:
            values = _transpose_quads(values)
            lane_elements = [
                _expand_quads([lane % 4 * lanes + lane // 4 * 4]) for lane in range(lanes)
            ]
        combined = concatenate_vectors(values)

        def store_per_lane() -> None:
            for elements, pointer in zip(lane_elements, self._get_store_pointers(), strict=True):
                pointer.emit_store(combined.shuffle_vector(elements))

        def store_contiguous() -> None:
            self._get_pointer(0).emit_store(
                combined.shuffle_vector([index for elements in lane_elements for index in elements])
            )

        if not self._is_contiguous(width):
            store_per_lane()
        elif self.mask:
            self.base_pointer.builder.emit_if_else(
                self.mask.reduce_vector("and"), store_contiguous, store_per_lane
            )
        else:
            store_contiguous()

    def add_atomically(self, value: Register) -> None:
        values = value.broadcast_to(self.indices.count)
        for lane, pointer in enumerate(self._get_store_pointers()):
            value.builder.emit_instruction(
                "i32", 0, f"atomicrmw add {pointer}, {values.extract_element(lane)} monotonic"
            )

    def prefetch_stream(self, width: int, index: LanePattern) -> None:
        """Prefetch what later iterations of a contiguous load will read, once per cache line."""
        elements_per_line = 8 * _CACHE_LINE_BYTES // ELEMENT_BITS[self.element]
        is_within_line = (
            index.modulus % elements_per_line == 0 and index.offsets[0] % elements_per_line != 0
        )
        if self._is_contiguous(width) and not is_within_line:
            code = self.base_pointer.builder
            size = len(self.steps) * width * ELEMENT_BITS[self.element] // 8
            access_type, locality, cache_type = (code.make_constant("i32", x) for x in (0, 3, 1))
            for offset in range(
                _PREFETCH_DISTANCE_BYTES, _PREFETCH_DISTANCE_BYTES + size, _CACHE_LINE_BYTES
            ):
                line = self._get_pointer(0).offset_pointer("i8", offset)
                code.emit_call(
                    "llvm.prefetch.p0", "void", 0, line, access_type, locality, cache_type
                )

    def _is_contiguous(self, width: int) -> bool:
        """Whether the lanes access adjacent ranges of `width` elements, in lane order."""
        return list(self.steps) == list(range(0, self.indices.count * width, width))

    def _expand_mask(self, width: int) -> Register:
        assert self.mask
        return self.mask.shuffle_vector([i // width for i in range(self.mask.count * width)])

    def _get_pointer(self, step: int) -> Register:
        assert self.first
        return self.base_pointer.offset_pointer(self.element, self.first).offset_pointer(
            self.element, step
        )

    def _get_lane_pointers(self, mask: Register | None = None) -> list[Register]:
        if self.first and not mask:
            return [self._get_pointer(step) for step in self.steps]
        indices = mask.emit_select(self.indices, 0) if mask else self.indices
        return [
            self.base_pointer.offset_pointer(self.element, indices.extract_element(i))
            for i in range(indices.count)
        ]

    def _get_store_pointers(self) -> list[Register]:
        """Return each lane's store address. Inactive lanes get a stack slot, to avoid branches."""
        if not self.mask:
            return self._get_lane_pointers()
        scratch = self.base_pointer.builder.allocate_variable("i32", 4).pointer
        return [
            self.mask.extract_element(i).emit_select(p, scratch)
            for i, p in enumerate(self._get_lane_pointers())
        ]


def _expand_quads(starts: Sequence[int]) -> list[int]:
    return [start + i for start in starts for i in range(4)]


def _transpose_quads(rows: Sequence[Register]) -> list[Register]:
    """Transpose each 4 x 4 block of four vectors. LLVM would use twice as many shuffles."""
    count = rows[0].count

    def interleave_vectors(a: Register, b: Register, pattern: Sequence[int]) -> list[Register]:
        return [
            a.shuffle_vector([quad + half + i for quad in range(0, count, 4) for i in pattern], b)
            for half in (0, 2)
        ]

    upper, lower = (
        interleave_vectors(rows[i], rows[i + 1], (0, count, 1, count + 1)) for i in (0, 2)
    )
    return [
        x
        for a, b in zip(upper, lower, strict=True)
        for x in interleave_vectors(a, b, (0, 1, count, count + 1))
    ]
