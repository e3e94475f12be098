import sys

import rounds

rounds.work_with_torch(sys.argv[1])
