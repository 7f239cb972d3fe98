"""Network evaluations, compared with lc0's outputs and with a NumPy reference."""

import importlib
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import chess
import chess.variant
import numpy as np
import pytest
from support.devices import require_device
from support.lc0 import tiny_networks
from support.lc0.boards import LC0_DATA_DIRECTORY, generate_random_boards, load_lc0_outputs
from support.lc0.generator import RandomLayers, encode_tensor
from support.lc0.reference import ReferenceNetwork, assert_evaluations_close

import syclone.chess
from syclone.chess import Network
from syclone.chess.network.model import Lc0Model
from syclone.devices.tuning.presets import NVIDIA
from syclone.formats.lc0.reader import read_lc0_weights
from syclone.kernels.elementwise.layer_norm import apply_layer_norm_two_pass
from syclone.lang import Buffer, Kernel, Launch
from syclone.lang.codegen.c.cuda import make_cuda_target

BOARDS = generate_random_boards(13)
PRECISIONS = [("fp32", 1e-3), ("fp16", 1e-2)]


def parse_weights(tmp_path, message, **heads):
    return read_lc0_weights(tiny_networks.write_net_file(tmp_path / "net.pb.gz", message), **heads)


def parse_lc0_results(results):
    return [
        (x["q"], x["d"], x["m"], {chess.Move.from_uci(k): p for k, p in x["policy"].items()})
        for x in results
    ]


@pytest.mark.parametrize(("precision", "tolerance"), PRECISIONS)
def test_evaluations_match_lc0(real_device, precision, tolerance):
    data, boards = load_lc0_outputs()
    assert len(data["nets"]) == 6
    for name, expected in data["nets"].items():
        with Network(
            read_lc0_weights(LC0_DATA_DIRECTORY / name), real_device, precision, 32
        ) as network:
            assert_evaluations_close(
                network.evaluate(boards), parse_lc0_results(expected["results"]), tolerance
            )


@pytest.mark.parametrize(
    "build_net", [tiny_networks.build_attention_net, tiny_networks.build_tower_net]
)
def test_every_device_matches_reference(device, tmp_path, build_net):
    message, boards = build_net(), BOARDS[1:4]
    actual = Network(parse_weights(tmp_path, message), device, "fp16", 3).evaluate(boards)
    assert_evaluations_close(actual, map(ReferenceNetwork(message), boards), 5e-3)


@pytest.mark.parametrize(
    "build_net",
    [
        tiny_networks.build_attention_net,
        tiny_networks.build_tower_net,
        tiny_networks.build_classical_net,
        tiny_networks.build_single_head_net,
        tiny_networks.build_hybrid_net,
        tiny_networks.build_attention_policy_net,
    ],
)
def test_every_architecture_matches_reference(tmp_path, build_net):
    message = build_net()
    with syclone.chess.load(
        tiny_networks.write_net_file(tmp_path / "Абв 田中.pb", message), "cpu"
    ) as network:
        assert_evaluations_close(
            network.evaluate(BOARDS), map(ReferenceNetwork(message), BOARDS), 2e-5
        )


def test_policy_and_value_heads_are_selectable(tmp_path):
    message, layers = tiny_networks.build_attention_net(), RandomLayers(9)
    policies, values = message[10][45], message[10][44]
    policies[5] = policies[3] | layers.make_dense(1, 20, 12) | layers.make_dense(3, 12, 12)
    values[3] = values[1] | layers.make_dense(1, 20, 5)
    path = tiny_networks.write_net_file(tmp_path / "net.pb", message)
    with syclone.chess.load(path, "cpu", policy_head="soft", value_head="st") as network:
        assert_evaluations_close(
            network.evaluate(BOARDS), map(ReferenceNetwork(message, 5, 3), BOARDS), 2e-5
        )
    with pytest.raises(syclone.ModelError, match="no value head 'q', only: winner, st"):
        syclone.chess.load(path, "cpu", value_head="q")


@pytest.mark.parametrize(
    "build_net", [tiny_networks.build_classical_net, tiny_networks.build_attention_net]
)
def test_evaluations_are_independent_of_batch_size(real_device, tmp_path, build_net):
    """The classical network also covers old files, which have no NetworkFormat."""
    weights, boards = parse_weights(tmp_path, build_net()), generate_random_boards(7)
    is_slow = real_device.info.kind == "emulated"
    with Network(weights, real_device, batch_size=1024) as network:
        unbatched = [tuple(vars(network.evaluate([board])[0]).values()) for board in boards]
        for size in (5, 9) if is_slow else (1, 255, 256, 257, 1024, 1025):
            actual = network.evaluate((boards * 147)[:size])
            assert_evaluations_close(actual, (unbatched * 147)[:size], 1e-5)


def test_evaluate_is_thread_safe(tmp_path):
    with syclone.chess.load(
        tiny_networks.write_net_file(tmp_path / "n.pb", tiny_networks.build_tower_net()),
        "cpu",
    ) as network:
        unbatched = [network.evaluate([board]) for board in BOARDS]
        with ThreadPoolExecutor(4) as pool:
            assert (
                list(pool.map(lambda board: network.evaluate([board]), BOARDS * 5)) == unbatched * 5
            )


def test_loaded_network_does_not_retain_host_weights(tmp_path):
    weights = parse_weights(tmp_path, tiny_networks.build_attention_net())
    matrix = weakref.ref(weights.encoders[0].feed_forward.first.weights)
    with Network(weights, require_device("cpu"), batch_size=1) as network:
        del weights
        assert matrix() is None
        assert len(network.evaluate(BOARDS[:1])) == 1


def test_terminal_positions_have_empty_policy(tmp_path):
    mated, stalemated = chess.Board("k6R/8/1K6/8/8/8/8/8 b"), chess.Board("k7/2Q5/1K6/8/8/8/8/8 b")
    with syclone.chess.load(
        tiny_networks.write_net_file(tmp_path / "n.pb", tiny_networks.build_tower_net()),
        "cpu",
    ) as network:
        actual = network.evaluate([mated, chess.Board(), stalemated])
        assert [len(x.policy) for x in actual] == [0, 20, 0]
        assert network.evaluate([mated])[0].policy == {}
        assert sum(actual[1].wdl) == pytest.approx(1)
        assert network.evaluate([]) == []


def test_fp16_overflow_raises_model_error(tmp_path):
    message = tiny_networks.build_tower_net()
    message[10][1][2] = encode_tensor(np.linspace(1e5, 2e5, 20))
    path = tiny_networks.write_net_file(tmp_path / "n.pb", message)
    with pytest.raises(syclone.ModelError, match="overflows fp16; use fp32"):
        syclone.chess.load(path, "cpu", "fp16").evaluate(BOARDS)
    assert len(syclone.chess.load(path, "cpu").evaluate(BOARDS)) == len(BOARDS)


def test_attention_scores_may_exceed_fp16_range(tmp_path):
    message = tiny_networks.build_attention_net()
    smolgen = message[10][27][0][1][9]
    smolgen[8], smolgen[9] = (encode_tensor(np.full(12, x)) for x in (0.0, 1000.0))
    message[10][35] = encode_tensor(np.eye(64).ravel().repeat(6) * 100)
    with syclone.chess.load(
        tiny_networks.write_net_file(tmp_path / "n.pb", message), "cpu", "fp16"
    ) as network:
        assert_evaluations_close(
            network.evaluate(BOARDS), map(ReferenceNetwork(message), BOARDS), 5e-3
        )


def test_invalid_arguments_raise_input_error(tmp_path):
    path = tiny_networks.write_net_file(tmp_path / "n.pb", tiny_networks.build_tower_net())
    for options, pattern in [({"precision": "int8"}, "fp32 or fp16"), ({"batch_size": 0}, "1024")]:
        with pytest.raises(syclone.InputError, match=pattern):
            syclone.chess.load(path, "cpu", **options)
    network = syclone.chess.load(path, "cpu")
    for boards, pattern in [
        (chess.Board(), "a list of boards"),
        ([chess.STARTING_FEN], "not str"),
        ([chess.Board("8/8/8/8/8/8/8/K7 w")], "missing king"),
        ([chess.variant.AtomicBoard()], "atomic"),
    ]:
        with pytest.raises(syclone.InputError, match=pattern):
            network.evaluate(boards)
    network.close()
    with pytest.raises(syclone.InputError, match="closed"):
        network.evaluate(BOARDS)


def test_every_kernel_compiles_for_nvidia(tmp_path):
    nvrtc = pytest.importorskip("syclone.devices.compilers.nvrtc", reason="NVRTC has no wheel here")
    gpu = SimpleNamespace(
        info=SimpleNamespace(compute_unit_count=132, max_allocation=1 << 32),
        tuning=NVIDIA,
        alloc=lambda dtype, size: Buffer(dtype, None, size),
        upload_async=lambda buffer, array: None,
    )
    launches = {}
    for build_net, fp16, use_blas in [
        (tiny_networks.build_attention_net, 1, 1),
        (tiny_networks.build_attention_net, 0, 0),
        (tiny_networks.build_tower_net, 1, 1),
    ]:
        gpu.find_blas_library = lambda _, has_blas=use_blas: (
            SimpleNamespace(half=True) if has_blas else None
        )
        nodes = Lc0Model(parse_weights(tmp_path, build_net()), gpu, bool(fp16), 1).build_graph(1)
        launches |= {node.kernel: node for node in nodes if isinstance(node, Launch)}
    modules = {importlib.import_module(kernel.function.__module__) for kernel in launches}
    assert len(modules) == 5  # Input and output, dense GEMM, LayerNorm, attention, and Winograd.
    members = [x for module in modules for x in vars(module).values()]
    kernels = {x for x in members if isinstance(x, Kernel)}
    assert kernels - set(launches) == {apply_layer_norm_two_pass}
    for launch in launches.values():
        assert nvrtc.compile_cubin(launch.build_ir(make_cuda_target(90))).startswith(b"\x7fELF")
