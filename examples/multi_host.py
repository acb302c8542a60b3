"""GAE over one rollout whose time axis is spread across hosts. Run it once on each:

python examples/multi_host.py --coordinator HOST:PORT --hosts 2 --rank 0
python examples/multi_host.py --coordinator HOST:PORT --hosts 2 --rank 1
"""

import argparse

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreturns as jr

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--coordinator", required=True, help="the address of the host with rank 0")
parser.add_argument("--hosts", type=int, required=True)
parser.add_argument("--rank", type=int, required=True)
args = parser.parse_args()
jax.distributed.initialize(args.coordinator, args.hosts, args.rank, coordinator_bind_address=args.coordinator)

# Each host would load only its own rows. Here all draw the whole rollout, to check the answer.
shape = (1024 * jax.device_count(), 16)
random = np.random.default_rng(0)
rollout = dict(
    rewards=random.normal(size=shape), values=random.normal(size=shape), terminated=random.random(shape) < 1e-4
)
settings = dict(last_value=0, gamma=0.999, lam=0.999, time_axis=0)

over_time = NamedSharding(Mesh(np.array(jax.devices()), "time"), PartitionSpec("time"))
sharded = {name: jax.make_array_from_callback(shape, over_time, x.__getitem__) for name, x in rollout.items()}
advantages = jr.normalize(jr.gae(**sharded, **settings).advantages)

expected = jr.reference.normalize(jr.reference.gae(**rollout, **settings).advantages)
for shard in advantages.addressable_shards:
    np.testing.assert_allclose(shard.data, expected[shard.index], atol=1e-5)
    print(f"host {args.rank}: rows {shard.index[0].start} to {shard.index[0].stop} match the reference")
