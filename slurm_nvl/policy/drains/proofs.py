"""The site's own test of a node, as a job on the spares that any recovery may cancel.

A returning node is kept among the spares, and is used for nothing else until it has passed.
"""

from __future__ import annotations

from slurm_nvl.model.actions import Drain, DropTest, Plan, StartTest
from slurm_nvl.model.history import History
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import REASON_PREFIX, SPARES, Job, Node, Snapshot
from slurm_nvl.policy.spares.lending import TEST_PREFIX, is_test

_START_TIME = 60  # seconds in which Slurm must start a test
_RETRY = 300  # seconds after a test that it did not start
_MOST_DOUBTED = 3  # spares that may fail in a row before the test itself is blamed


def subject_of(test: Job) -> str:
    return test.name.removeprefix(TEST_PREFIX)


def observe(snapshot: Snapshot, config: Config, history: History) -> None:
    """Record the results of tests. Each is seen often, as Slurm lists ended jobs for 5 minutes."""
    for job in snapshot.jobs.values() if config.tests.command else ():
        if not is_test(job, config):
            continue
        node = subject_of(job)
        if job.finished <= max(history.passed.get(node, 0), history.returned.get(node, 0)):
            continue
        if job.state == "COMPLETED":
            history.passed[node] = job.finished
            history.flunked.pop(node, None)
        elif job.state in ("FAILED", "TIMEOUT", "OUT_OF_MEMORY"):
            history.flunked[node] = max(job.finished, history.flunked.get(node, 0))
    for name in history.flunked.keys() & history.out.keys():
        del history.flunked[name]


def untested(snapshot: Snapshot, config: Config, history: History) -> frozenset[str]:
    """Return the nodes that have failed the test or owe one, unless a job got there first."""
    if not config.tests.command:
        return frozenset()
    back = (name for name, at in history.returned.items() if history.passed.get(name, 0) < at)
    return frozenset(
        name
        for name in (*back, *history.flunked)
        if name in snapshot.rack_of and snapshot.nodes[name].in_service
        if all(is_test(job, config) for job in snapshot.occupants.get(name, ()))
    )


def plan_tests(
    snapshot: Snapshot, config: Config, history: History, spares: frozenset[str], plan: Plan
) -> frozenset[str]:
    """Follow and start the tests of these spares. Return the nodes that they need reserved."""
    if not config.tests.command:
        return frozenset()
    jobs = [job for job in snapshot.jobs.values() if is_test(job, config)]
    _drain_those_that_failed(snapshot, config, history, plan)
    for job in (job for job in jobs if job.queued):
        _follow_waiting(job, snapshot, plan)
    if stranger := _other_tester(snapshot, config):
        plan.alerts["tests.user"] = f"no node is tested: set tests.user to {stranger}"
        return snapshot.reservations.closed_spares & spares
    under_way = [job for job in jobs if not job.ended or job.state == "COMPLETING"]
    in_use = spares.intersection(node for test in under_way for node in test.required)
    idle = _testable(spares - _taken(jobs, under_way, snapshot.now), snapshot, history)
    due = [node for node in idle if node.name in snapshot.untested]
    if not (due or under_way or plan.incidents):  # one spare at a time, so that few are ever in use
        due = _spares_due(idle, snapshot, config, history)
    return in_use | _start_tests(due, idle, snapshot, config, plan)


def _other_tester(snapshot: Snapshot, config: Config) -> str | None:
    """Return the user that our tests run as, if that is not tests.user.

    No pass would then know its own tests, and each would submit another.
    """
    users = (
        job.user
        for job in snapshot.jobs.values()
        if job.name.startswith(TEST_PREFIX) and job.reservation == SPARES and job.required
        if not (job.marks.borrow or is_test(job, config))
    )
    return min(users, default=None)


def _taken(tests: list[Job], under_way: list[Job], now: float) -> set[str]:
    """Return the nodes that have a test, or whose last one was only just called off."""
    taken = {node for test in under_way for node in (*test.required, subject_of(test))}
    return taken | {subject_of(test) for test in tests if _was_called_off(test, now)}


def _testable(spares: frozenset[str], snapshot: Snapshot, history: History) -> list[Node]:
    closed = snapshot.reservations.closed_spares
    names = sorted(spares - history.flunked.keys(), key=lambda name: (name not in closed, name))
    return [node for node in map(snapshot.nodes.__getitem__, names) if _is_idle(node)]


def _start_tests(
    due: list[Node], idle: list[Node], snapshot: Snapshot, config: Config, plan: Plan
) -> frozenset[str]:
    """Start a test for each node that has yet to pass, or else for one spare. Return their nodes.

    A test whose nodes are not reserved yet starts in the next pass.
    """
    needed = frozenset[str]()
    for node in due:
        if nodes := _with_its_mates(node, idle, snapshot, config):
            idle, needed = [other for other in idle if other.name not in nodes], needed | nodes
            if nodes <= snapshot.reservations.closed_spares:
                command, options = config.tests.command, _options(node, config)
                plan.add(StartTest(node, nodes, command, options, code=ReasonCode.TEST_DUE))
            if node.name not in snapshot.untested:
                break
    return needed


def _is_idle(node: Node) -> bool:
    return node.healthy and not (node.busy or node.completing or node.asleep)


def _was_called_off(test: Job, now: float) -> bool:
    return test.state == "CANCELLED" and now < test.finished + _RETRY


def _follow_waiting(test: Job, snapshot: Snapshot, plan: Plan) -> None:
    plan.run_again_at(test.submitted + _START_TIME, snapshot.now)
    if snapshot.now >= test.submitted + _START_TIME:
        plan.add(
            DropTest(test, f"Slurm has not started it ({test.reason})", code=ReasonCode.TEST_OVER)
        )


def _spares_due(
    idle: list[Node], snapshot: Snapshot, config: Config, history: History
) -> list[Node]:
    """Return the spares that are due a test, the longest untested first."""
    interval = config.tests.interval
    if not interval:
        return []
    idle = sorted(idle, key=lambda node: history.passed.get(node.name, 0))
    if len(history.flunked) >= _MOST_DOUBTED:
        since = max(history.flunked.values())
        return idle if snapshot.now >= since + interval else []
    if history.flunked:  # any spare will do, to show that the test can pass
        return idle
    return [node for node in idle if snapshot.now >= history.passed.get(node.name, 0) + interval]


def _drain_those_that_failed(
    snapshot: Snapshot, config: Config, history: History, plan: Plan
) -> None:
    """Drain nodes that failed the test: a returning one at once, a spare once another passes."""
    last_pass, doubted = max(history.passed.values(), default=0), []
    for name, at in sorted(history.flunked.items()):
        if name not in snapshot.untested:
            continue
        rack = map(snapshot.nodes.__getitem__, snapshot.rack_of[name].nodes)
        has_room = sum(node.drained_by_us for node in rack) < config.guardrails.drains_per_rack
        was_out = history.passed.get(name, 0) < history.returned.get(name, 0)
        if was_out or (last_pass > at and has_room):
            reason = f"{REASON_PREFIX}failed the site's test"
            plan.add(Drain(snapshot.nodes[name], reason, code=ReasonCode.TEST_FAILED))
        else:
            doubted.append(name)
    if len(doubted) >= _MOST_DOUBTED:
        plan.alerts["tests"] = (
            f"{brief(doubted)} failed the site's test, and no node has passed since, so none is "
            "drained: try tests.command by hand"
        )


def _with_its_mates(
    node: Node, idle: list[Node], snapshot: Snapshot, config: Config
) -> frozenset[str]:
    """Return the node and its partners for a test, fewer if the rack lacks sound idle spares."""
    if node not in idle:
        return frozenset()
    rack = snapshot.rack_of[node.name].nodes
    mates = [
        n.name for n in idle if n != node and n.name in rack and n.name not in snapshot.untested
    ]
    return frozenset({node.name, *mates[: config.tests.nodes - 1]})


def _options(node: Node, config: Config) -> tuple[str, ...]:
    """Return sbatch's options for a node's test. The site's own come last, and so win."""
    managed = sorted(name for name in node.partitions if config.shape_of(name))
    partition = config.default_partition if config.default_partition in managed else managed[0]
    gpus = min(shape.gpus_per_node for shape in config.shapes_of([partition]))
    return (
        f"--job-name={TEST_PREFIX}{node.name}",
        f"--reservation={SPARES}",
        f"--partition={partition}",
        f"--gpus-per-node={gpus}",
        f"--time={max(1, round(config.tests.time_limit / 60))}",
        *config.tests.options,
    )
