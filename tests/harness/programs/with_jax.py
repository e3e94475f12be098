import sys

import jax
import rounds
from jax.experimental.multihost_utils import process_allgather

jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize()
rounds.work(sys.argv[1], jax.process_index(), lambda n: int(process_allgather(n).sum()))
