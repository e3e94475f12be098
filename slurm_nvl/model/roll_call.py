"""The times of the roll call, by which the daemon misses a dead node long before Slurm would.

A node that is cut off looks dead, and its tasks would go on writing beside the job's next run. So
each node holds a lease. The daemon renews it by a Call, and failing that the node's rack-mates do,
by a Pong. A node whose lease runs out stops its jobs (policy/drains/contact.py), and only then may
the daemon restart them elsewhere (policy/drains/roll.py).

protocol.py has the datagrams. A stamp in one is a reading of the sender's own monotonic clock, and
is only ever given back to it, so no clocks need agree.
"""

# In seconds:
INTERVAL = 1  # between calls
LEASE = 3.25  # from a stamp that has come back. The daemon's come back one call later
STOPS_WITHIN = LEASE + 0.5  # of the last time that anyone reached the node
# The daemon's trust in a node's promise to stop ends this long after it last heard most of the
# rack. A node keeps the promise for longer, until most of its rack has had no call for DAEMON_GONE.
RACK_LOST, DAEMON_GONE = 10, 15
