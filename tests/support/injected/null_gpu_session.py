"""Drive the host path on a null Intel GPU with the model `sys.argv[1]`. Prints a JSON report."""

import gc
import json
import sys
from dataclasses import asdict

from support.null_gpu import ZeroDownloadDevice

import syclone
from syclone.devices.backends.registry import BACKENDS
from syclone.devices.blas.onednn import OneDnn
from syclone.devices.discovery.probe_cache import Retry, list_probed_devices
from syclone.probe.checks import build_checks, record_checks

report = {"onednn_gemm_count": 0, "token_counts": []}


def count_gemm(library, gemm, bind=OneDnn.bind_gemm):
    report["onednn_gemm_count"] += 1
    return bind(library, gemm)


OneDnn.bind_gemm = count_gemm
(info,) = [info for info in list_probed_devices(BACKENDS["sycl"], Retry.ALWAYS) if info.is_gpu]
device = ZeroDownloadDevice(**vars(BACKENDS["sycl"].open_device(info)))
report |= {"info": asdict(info), "fast_paths": device.fast_paths}
for replay in record_checks(device, build_checks(device)):
    replay()
    device.wait_until_idle()
report["onednn_gemm_count"] = 0

# The second load launches directly the kernels that the first launched through SYCL, beside oneDNN.
for matmul in ("onednn", "builtin"):
    with syclone.load(sys.argv[1], device, 256, matmul=matmul) as model:
        for prompt_length in (3, 100) if matmul == "onednn" else (100, 3):
            tokens = model.generate(range(prompt_length), 4, ignore_eos=True)
            report["token_counts"].append(len(list(tokens)))
    del model, tokens
    gc.collect()
print(json.dumps(report))
