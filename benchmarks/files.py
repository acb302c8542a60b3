"""`annotate` beside plain reading and writing, beside `import jax`, and beside pandas with lfilter.

Each contender runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

GAMMA, BLOCK, LENGTH = 0.99, 1_000_000, 200
PRIME = 2_147_483_647

# For each store: the environments that take turns, the steps of an episode, and the target beside reading and writing.
STORES = {
    "ordered": (1, LENGTH, 1.3),
    "interleaved": (1024, LENGTH, 3),
    "shuffled": (1, LENGTH, 3),
    "an-id-a-step": (1, 1, 3),
}


def blocks(store, steps):
    envs, length, _ = STORES[store]
    for start in range(0, steps, BLOCK):
        rows = np.arange(start, min(start + BLOCK, steps))
        if store == "shuffled":
            rows = rows * PRIME % steps  # A permutation that needs no memory.
        tick, env = np.divmod(rows, envs)
        columns = {
            "episode": tick // length * envs + env,
            "reward": np.random.default_rng(start).standard_normal(len(rows), np.float32),
            "done": (tick + 1) % length == 0,
        }
        yield pa.table(columns | {"step": tick % length} if store == "shuffled" else columns)


def make(path, store, steps):
    with pq.ParquetWriter(path, next(blocks(store, 1)).schema) as writer:
        for block in blocks(store, steps):
            writer.write_table(block)


def annotate(source, output, **options):
    from jaxreturns import files

    warm_up = output.with_name("warm-up.parquet")
    make(warm_up, "ordered", 3)
    files.annotate(warm_up, output, gamma=GAMMA, force=True)
    yield
    files.annotate(source, output, gamma=GAMMA, force=True, **options)


def read_and_write(source, output):
    """The same columns in and out through the same writer, with no returns worked out."""
    from jaxreturns.files.drafts import drafting
    from jaxreturns.files.writers import write_parquet

    def tables():
        for batch in pq.ParquetFile(source, pre_buffer=False).iter_batches(1 << 19):
            reward = batch["reward"].cast(pa.float64())
            steps = batch["step"] if "step" in batch.schema.names else np.arange(len(batch))
            columns = [batch["episode"], steps, reward, reward, batch["done"]]
            yield pa.table(columns, ["episode", "step", "reward", "returns", "complete"])

    schema = next(tables()).schema
    yield
    with drafting(output, [], force=True) as draft:
        write_parquet(tables(), schema, draft)


def measure(contender, source, output, options):
    phases = contender(source, output, **options)
    next(phases)
    start = time.perf_counter()
    next(phases, None)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def apart(contender, source, output, **options):
    """Seconds after imports, and peak gigabytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, contender, source, output, options).result()


def best_seconds(call, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def with_lfilter(frame):
    from scipy.signal import lfilter

    rewards = frame.groupby("episode", sort=False)["reward"]
    return frame.assign(returns=rewards.transform(lambda r: lfilter([1], [1, -GAMMA], r.to_numpy()[::-1])[::-1]))


def race_store(store, folder, steps, cluster):
    source, output = folder / "in.parquet", folder / "out.parquet"
    make(source, store, steps)
    plain, _ = apart(read_and_write, source, output)
    seconds, gigabytes = apart(annotate, source, output, cluster=cluster)
    assert pq.read_metadata(output).num_rows == steps
    print(
        f"{store:<13} {steps / seconds / 1e6:5.1f} Msteps/s, {seconds / plain:.2f}x reading and writing "
        f"(target {STORES[store][2]}), {gigabytes:.2f} GB (target 1)"
    )


def race_wide_lines(folder, lines=8000):
    source, line = folder / "wide.jsonl", json.dumps({"reward": 1, "text": "x" * 100_000}) + "\n"
    with source.open("w") as file:
        file.writelines(line for _ in range(lines))
    _, gigabytes = apart(annotate, source, folder / "out.parquet", keep="text")
    print(f"wide-lines    {gigabytes:.2f} GB for {source.stat().st_size / 1e6:.0f} MB of JSON (target 1)")


def race_three_rows(folder):
    (folder / "in.csv").write_text("reward,done\n1,0\n2,0\n4,1\n")
    command = ["-m", "jaxreturns", "annotate", "in.csv", "-o", "out.csv", "--gamma", "0.5", "--force"]
    ours, bare = (
        best_seconds(
            lambda words=words: subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
        )
        for words in (command, ["-c", "import jax"])
    )
    print(f"three-rows    {ours:.2f} s, {ours / bare:.2f}x import jax (target 2)")


def race_frame():
    from jaxreturns import files

    for store in ("ordered", "interleaved"):
        frame = next(blocks(store, BLOCK)).to_pandas()
        found = files.annotate(frame, gamma=GAMMA)
        np.testing.assert_allclose(found["returns"], with_lfilter(frame)["returns"], atol=1e-4)
        ours = best_seconds(lambda frame=frame: files.annotate(frame, gamma=GAMMA))
        theirs = best_seconds(lambda frame=frame: with_lfilter(frame))
        print(f"frame         {store}: {ours * 1e3:.0f} ms, {theirs / ours:.1f}x as fast as pandas (target 5)")


if __name__ == "__main__":
    races = [*STORES, "wide-lines", "three-rows", "frame"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=races, action="append", help="may be repeated")
    parser.add_argument("--steps", type=float, default=1e8)
    parser.add_argument("--cluster", help="a Dask scheduler's address. The memory is then that of the caller alone")
    args = parser.parse_args()

    for race in args.only or races:
        with tempfile.TemporaryDirectory() as name:
            if race in STORES:
                race_store(race, Path(name), int(args.steps), args.cluster)
            elif race == "wide-lines":
                race_wide_lines(Path(name))
            elif race == "three-rows":
                race_three_rows(Path(name))
            else:
                race_frame()
