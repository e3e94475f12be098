import sys

import rounds
from mpi4py.MPI import COMM_WORLD

rounds.work(sys.argv[1], COMM_WORLD.rank, COMM_WORLD.allreduce)
