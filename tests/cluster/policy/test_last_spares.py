"""The default: one spare beside each large job, and small jobs on what is left over."""

import pytest

from harness.cluster import by_rack, wait
from harness.story import Story

SHORT = "--time=10"


def beside_it(lab, place):
    """Return the node at this place in each of the racks of `two_slices`."""
    return {lab.rack(rack)[place] for rack in ("r02", "r03")}


def two_slices(lab):
    """Return the story of a job in r02 and r03, once the daemon has seen it."""
    story = Story(lab)
    wait("a spare in each of its racks", lambda: lab.spares() == beside_it(lab, -1))
    lab.wait_for_a_pass()
    return story


def placed(lab, *options):
    (node,) = lab.wait_running(lab.submit("-N1", *options), limit=20).nodes
    return node


@pytest.mark.both_releases
def test_small_jobs_take_what_is_left_over_and_only_short_ones_the_last_spares(site):
    assert site.spares() == set()
    story = two_slices(site)
    assert {placed(site), placed(site)} == beside_it(site, -2)
    assert placed(site) == "r01n01"

    site.add_to_slurm_conf()  # a reconfigure
    site.wait_for_a_pass()
    assert {placed(site, SHORT), placed(site, SHORT)} == beside_it(site, -1)
    assert "once a short job has ended" in site.why(story.job)

    site.run("scancel", "--me")
    wait("all to be given back", lambda: not site.spares() and site.weights() == {1})


@pytest.mark.both_releases
@pytest.mark.full_racks
def test_a_jobs_own_wishes_come_before_the_steering(site):
    two_slices(site)
    for node, feature in (("r01n07", "wanted"), ("r01n09", "liked")):
        fields = f"AvailableFeatures={feature}", f"ActiveFeatures={feature}"
        site.admin("update", f"NodeName={node}", *fields)
    mine = "ReservationName=mine", "Nodes=r01n11", "StartTime=now", "Duration=1-0"
    site.admin("create", *mine, "Users=researcher")
    assert placed(site, "--constraint=wanted") == "r01n07"
    assert placed(site, "--prefer=liked") == "r01n09"
    assert placed(site, "--reservation=mine") == "r01n11"


@pytest.mark.both_releases
def test_a_job_without_segments_spans_racks_beside_the_steering(boot):
    for lab in boot(4):
        size = lab.lab.spec.rack_size
        lab.start(lab.slices(), f"--exclude=r0[1-3]n[01-{size:02}]")
        wait("its spare", lab.spares)
        lab.wait_for_a_pass()
        job = lab.start(f"-N{2 * size}", "--nvl-off", using="nvl-sbatch")
        assert list(by_rack(lab.job(job).nodes).values()) == [size, size]


def test_a_recovery_waits_for_a_short_guest_and_evicts_no_one(small_site):
    site = small_site
    site.configure("recovery: {give_up_after: 5}")
    story = Story(site)
    (spare,) = wait("its spare", site.spares)
    long, short = site.start("-N1"), site.start("-N1", SHORT)
    site.lab.fail(victim := min(story.nodes))
    wait("the fence", lambda: spare in site.fences().get(f"nvl-fence-{story.job}", ()))
    site.wait_for_age(short, 15)  # well past the time for giving up
    assert [site.job(job).restarts for job in (long, short)] == [0, 0]
    site.run("scancel", short)
    assert site.wait_running(story.job, 1, limit=20).nodes == story.nodes - {victim} | {spare}


@pytest.mark.parametrize("rule", ["the site names small jobs", "the site's preemption"])
def test_a_guest_gives_way_where_the_site_says_so(small_site, rule):
    site, named = small_site, rule == "the site names small jobs"
    guest = site.start("-N2", *["--qos=scavenger"] * (not named), user="bob")
    story = Story(site)
    if named:
        site.configure("lending: {small_jobs: true}")
    assert story.fail().kept_racks
    assert site.job(guest).restarts == 1


def test_a_job_with_no_room_stays_first_in_line_and_gets_its_priority_back(small_site):
    site = small_site
    site.configure("recovery: {give_up_after: 5}")
    guest, story = site.start("-N2"), Story(site)
    own = int(site.field(story.job, "PriorityLong"))
    rival = site.submit(site.slices(), user="bob")
    site.admin("update", f"JobId={rival}", "Priority=1000000")
    site.lab.fail(min(story.nodes))
    wait("the note", lambda: "first in line" in site.job(story.job).comment)
    site.wait_no_fence()
    assert "so it is first in line" in site.why(story.job)
    assert site.job(guest).restarts == 0

    site.run("scancel", guest)
    site.wait_running(story.job, restarts=1)
    assert site.job(rival).state == "PENDING"
    wait("its own priority", lambda: int(site.field(story.job, "PriorityLong")) < 2 * own)


def test_a_borrower_is_lent_the_last_spare(small):
    story = Story(small)
    wait("its spare", small.spares)
    small.start("-N1")
    borrower = small.start("-N1", "--nvl-borrow", using="nvl-sbatch")
    assert small.job(borrower).nodes == {small.rack("r01")[-1]}
    wait("the offer to end", lambda: small.reservations().keys() == {"nvl-last-spares"})
    assert story.fail().kept_racks
