"""Parquet to Parquet: `annotate` beside plain reading and writing, and beside pandas with lfilter.

Each contender runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

GAMMA, BLOCK = 0.99, 1_000_000


def make(path, steps, envs, length):
    """Episodes of `length` steps, from `envs` environments that take turns."""
    schema = pa.schema({"episode": pa.int64(), "reward": pa.float32(), "done": pa.bool_()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, steps, BLOCK):
            tick, env = np.divmod(np.arange(start, min(start + BLOCK, steps)), envs)
            rewards = np.random.default_rng(start).standard_normal(len(tick), np.float32)
            writer.write_table(
                pa.table([tick // length * envs + env, rewards, (tick + 1) % length == 0], schema=schema)
            )


def annotate(source, output):
    from jaxreturns import files

    yield
    files.annotate(source, output, gamma=GAMMA, force=True)


def read_and_write(source, output):
    """The same columns in and out through the same writer, with no returns worked out."""
    from jaxreturns.files.writers import drafting, write_parquet

    def tables():
        for batch in pq.ParquetFile(source, pre_buffer=False).iter_batches(1 << 19):
            reward = batch["reward"].cast(pa.float64())
            columns = [batch["episode"], np.arange(len(batch)), reward, reward, batch["done"]]
            yield pa.table(columns, ["episode", "step", "reward", "returns", "complete"])

    yield
    with drafting(output, [], force=True) as draft:
        write_parquet(tables(), next(tables()).schema, draft)


def pandas_lfilter(source, output):
    import pandas as pd
    from scipy.signal import lfilter

    yield
    frame = pd.read_parquet(source)
    groups = frame.groupby("episode", sort=False)
    frame["returns"] = groups["reward"].transform(lambda r: lfilter([1], [1, -GAMMA], r.to_numpy()[::-1])[::-1])
    frame["step"] = groups.cumcount()
    frame.to_parquet(output)


def measure(contender, source, output):
    """Seconds after imports, and peak gigabytes."""
    phases = contender(source, output)
    next(phases)
    start = time.perf_counter()
    next(phases, None)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def first_returns(path):
    return next(pq.ParquetFile(path).iter_batches(100_000, columns=["returns"]))["returns"].to_numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=float, default=1e8)
    parser.add_argument("--envs", type=int, default=1, help="above 1, episodes are interleaved")
    parser.add_argument("--length", type=int, default=200)
    parser.add_argument("--alone", action="store_true", help="run only annotate")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        source, expected = Path(folder, "in.parquet"), None
        make(source, int(args.steps), args.envs, args.length)
        for contender in [annotate] if args.alone else [annotate, read_and_write, pandas_lfilter]:
            output = Path(folder, "out.parquet")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, gigabytes = pool.submit(measure, contender, source, output).result()
            if contender is not read_and_write:
                expected = first_returns(output) if expected is None else expected
                np.testing.assert_allclose(first_returns(output), expected, atol=1e-4)
            output.unlink()
            speed = args.steps / seconds / 1e6
            print(f"{contender.__name__:<15} {seconds:6.1f} s {speed:5.1f} Msteps/s {gigabytes:5.2f} GB")
