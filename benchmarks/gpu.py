"""For anyone with a GPU: the conformance suite on it, then every back end beside the peers.

    pip install ".[cuda,test,bench]" && python benchmarks/gpu.py

It needs no network. `--rehearse` runs the same steps on small inputs, on any device.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The tests and PyTorch need room too.

import jax
import numpy as np

from jaxreturns.bench import cases, peers, race, report

# steps × batch: the shapes for which rl-triton publishes times.
SHAPES = [
    (128, 4096),
    (8, 32768),
    (4096, 512),
    (2048, 4096),
    (512, 16384),
    (4096, 8192),
    (65536, 16),
    (32768, 256),
    (65536, 256),
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--json", type=Path, default=Path("gpu.json"))
parser.add_argument("--rehearse", action="store_true")
args = parser.parse_args()
on_gpu = jax.default_backend() == "gpu"
if not (on_gpu or args.rehearse):
    sys.exit('JAX sees no GPU. Run pip install ".[cuda]", or use --rehearse.')


def rl_triton(case, arrays):
    """It writes advantages only, 4 bytes a step fewer than the others."""
    if case.layout != "batch first":
        return None
    import torch
    from rl_triton import compute_gae

    rewards, values, ended = (torch.tensor(arrays[x]).float().cuda() for x in ("rewards", "values", "terminated"))
    rewards[:, -1] += cases.GAMMA * (1 - ended[:, -1]) * torch.tensor(arrays["last_value"]).cuda()

    def call():
        advantages = compute_gae(rewards, values, ended, gamma=cases.GAMMA, lambda_=cases.LAM)
        torch.cuda.synchronize()
        return advantages

    return call


def with_device_time(contender):
    """Also note how long the GPU's streams were busy in one call, from a profiler trace."""

    def prepare(case, arrays):
        call = contender.prepare(case, arrays)
        # A loop over time launches more kernels than is worth recording.
        if call is not None and (case.steps <= 512 or contender.name not in ("lax.scan", "rlax", 'backend="scan"')):
            call()
            with tempfile.TemporaryDirectory() as folder:
                with jax.profiler.trace(folder):
                    call()
                trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
            lines = [line for plane in trace.planes if "GPU" in plane.name for line in plane.lines]
            if busy := sum(event.duration_ns for line in lines if "Stream" in line.name for event in line.events):
                device_seconds[case, contender.name] = busy / 1e9
        return call

    return contender._replace(prepare=prepare)


tests = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "tests/test_conformance.py"]
conformance = subprocess.run(tests + ["-k", "half_precision"] * args.rehearse, cwd=Path(__file__).parents[1])

contenders = [one for one in (*race.ours(), *peers.installed()) if one.most_steps is None]
if on_gpu and importlib.util.find_spec("rl_triton"):
    contenders.append(cases.Contender("rl-triton", "peer", rl_triton))
device_seconds, rows = {}, []
for case in cases.grid(["gae"], [(32, 8)] if args.rehearse else SHAPES):
    for row in race.race(case, list(map(with_device_time, contenders)), 0.5):
        # Tracing has already compiled the call, so the race's own figure for that means nothing.
        rows.append(row | {"device_seconds": device_seconds.get((case, row["contender"])), "compile_seconds": None})

block = jax.device_put(np.ones(1 << (20 if args.rehearse else 28), np.float32))
copy = jax.jit(lambda x: x + 1)
copy_seconds = np.median(race.interleave({"copy": lambda: copy(block).block_until_ready()}, 1)["copy"])
run = {
    "machine": race.machine(),
    "conformance_passed": conformance.returncode == 0,
    "copy_gigabytes_per_second": 2 * block.nbytes / copy_seconds / 1e9,
    "rows": rows,
}
args.json.write_text(json.dumps(run, indent=1))
report.show(run)
for (case, name), seconds in device_seconds.items():
    print(f"{case.steps} × {case.batch}, {case.layout}, {name}: {seconds * 1e6:.1f} µs on the device")
print(f"Copy: {run['copy_gigabytes_per_second']:.0f} GB/s. Conformance passed: {run['conformance_passed']}.")
sys.exit(conformance.returncode)
