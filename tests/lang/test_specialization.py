"""Launches share compiled code only if they generate the same code."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from syclone.kernels.elementwise.fusion import RowBuffer, materialize_rows
from syclone.lang import Buffer, f32, kernel


def make_closure_kernel(value):
    @kernel
    def store_value(out: Buffer[f32]) -> None:
        out[0] = f32(value)

    return store_value


def make_default_kernel(value):
    @kernel
    def store_default(out: Buffer[f32], default: float = value) -> None:
        out[0] = f32(default)

    return store_default


@kernel
def store_result(out: Buffer[f32], get_value, argument) -> None:
    out[0] = f32(get_value(argument))


def make_dataclass_instance(value):
    @dataclass(frozen=True)
    class Constant:
        def __getitem__(self, index):
            return value

    return Constant()


class Opaque:
    def __init__(self, value):
        self.value = value

    def __getitem__(self, index):
        return self.value

    def __repr__(self):
        return "Opaque"


def make_long_array(value):
    """NumPy's `repr` omits the middle of it."""
    return np.where(np.arange(2001) == 1000, value, 0.0)


def get_middle(items):
    return float(items[1000])


def run_kernel(device, function, *arguments):
    out = device.alloc(f32, 1)
    device.run(function.over(1, device.tuning.subgroup)(out, *arguments))
    return device.download(out)[0]


@pytest.mark.parametrize("make_kernel", [make_closure_kernel, make_default_kernel])
def test_kernels_from_one_factory_have_their_own_code(real_device, make_kernel):
    assert [run_kernel(real_device, make_kernel(value)) for value in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("make_argument", [make_dataclass_instance, Opaque, make_long_array])
def test_arguments_that_have_equal_reprs_have_their_own_code(real_device, make_argument):
    actual = [run_kernel(real_device, store_result, get_middle, make_argument(x)) for x in (1, 2)]
    assert actual == [1, 2]


def test_a_function_at_a_reused_address_has_its_own_code(real_device):
    actual = [run_kernel(real_device, store_result, lambda _, x=x: x, None) for x in range(4)]
    assert actual == [0, 1, 2, 3]


def test_a_modified_argument_has_its_own_code(real_device):
    argument, actual = Opaque(0), []
    for value in (1, 2):
        argument.value = value
        actual.append(run_kernel(real_device, store_result, get_middle, argument))
    assert actual == [1, 2]


def test_containers_of_different_classes_have_their_own_code(real_device):
    def get_x(points):
        return points[0].x

    arguments = [[namedtuple("Point", fields)(1, 2)] for fields in ("x y", "y x")]
    assert [run_kernel(real_device, store_result, get_x, x) for x in arguments] == [1, 2]
    arguments = [type("Table", (list,), {"__getitem__": lambda *_, x=x: x})() for x in (1, 2)]
    assert [run_kernel(real_device, store_result, get_middle, x) for x in arguments] == [1, 2]


def test_equal_arguments_share_code():
    def get_key(value):
        return store_result.over(1, 8)(Buffer(f32, None), get_middle, value).specialization_key

    for make_argument in (make_long_array, lambda x: [x], lambda x: {"key": x}, range):
        assert get_key(make_argument(1)) == get_key(make_argument(1)) != get_key(make_argument(2))


def test_only_the_packages_own_code_is_cached_on_disk():
    class UserRows(RowBuffer):
        pass

    rows, user_rows = (kind(Buffer(f32, None), 8, 8) for kind in (RowBuffer, UserRows))
    assert materialize_rows.over(1, 8)(rows, rows).is_persistent
    assert not materialize_rows.over(1, 8)(rows, user_rows).is_persistent
    assert not make_closure_kernel(1).over(1, 8)(rows.values).is_persistent
