"""The recovery rules, one by one and then under thousands of simulated fault sequences."""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import pytest

from keepstep.checkpoint.manifest import File, Manifest, file_name
from keepstep.launch.records import claims
from keepstep.launch.recovery.catalog import Catalog
from keepstep.launch.recovery.policy import (
    Dispute,
    Failure,
    Limits,
    RecoveryState,
    decide,
    grow,
    share_of_vote,
    superseding,
)
from keepstep.run.folder import RunFolder

LIMITS = Limits(nodes=3, fewest=3, max_restarts=10, max_skipped=2, skip_spikes=False)
KNOWN = RecoveryState(active=("a", "b", "c"), spares=("s",))
FILE = File(file_name(0), 0, 8, 8, "", {})
LISTING = Manifest("run", 1, 0, 0, 0, False, 1, 1, {}, (FILE,))


def after(*failures, known=KNOWN, hours_apart=0, **limits):
    plans = []
    for number, failure in enumerate(failures):
        known, plan = decide(known, failure, replace(LIMITS, **limits), 3600 * hours_apart * number)
        plans.append(plan)
    return known, plans


def crash(step, node):
    return Failure("crash", step, "killed", (node,))


def bad_batch(step, spike=False):
    first = Failure("anomaly", step, "NaN", ("b",), sample=100 * step, spike=spike)
    return first, replace(first, nodes=(), recurred=True)


def test_progress_renews_the_budget():
    _, plans = after(*(Failure("unknown", step // 2, "?") for step in range(20)), max_restarts=2)
    assert {plan.action for plan in plans} == {"restart"}
    _, plans = after(*[Failure("paused", 5, "time is up")] * 3, max_restarts=2)
    assert [plan.action for plan in plans] == ["new_job", "new_job", "give_up"]


def test_a_shrunk_run_keeps_whole_pipelines_and_its_idle_node_is_a_spare():
    losses = (Failure("lost", 1, "gone", (node,)) for node in "ba")
    known, plans = after(*losses, known=RecoveryState(active=tuple("abcd")), nodes=4, fewest=2, unit=2)
    assert plans[0].text == "Going on with 2 of 4 nodes." and known.active == ("d", "c")


def test_an_error_that_recurs_at_one_step_is_a_bug():
    assert after(Failure("bug", 5, "a"), Failure("bug", 5, "b"))[1][-1].text.startswith("a. It failed twice")
    assert after(Failure("bug", 5, "a"), Failure("bug", 6, "a"))[1][-1].action == "restart"


def test_crashes_blame_only_a_node_that_stands_out_within_a_day():
    assert after(*(crash(step, "b") for step in range(3)))[0].active == ("a", "s", "c")
    assert after(*(crash(step, "abc"[step % 3]) for step in range(30)))[0].roster == KNOWN.roster
    assert after(*(crash(step, "b") for step in range(9)), hours_apart=13)[0].roster == KNOWN.roster


def test_the_cheapest_step_that_works_is_taken():
    losses = [Failure("lost", step, "silent", (node,)) for step, node in enumerate("abc")]
    assert after(*losses[:2], fewest=2)[0].active == ("s", "c")
    _, plans = after(*losses, fewest=2)
    assert [(plan.action, *plan.exclude) for plan in plans] == [("restart", "a"), ("restart", "b"), ("new_job", "c")]
    assert after(*losses[:2], Failure("memory", 2, "OOM"), fewest=2)[1][-1].action == "new_job"


def test_a_planned_move_needs_no_budget():
    assert after(Failure("paused", 5, "time is up"), max_restarts=0)[1][0].action == "new_job"


def test_a_node_that_alone_lacks_memory_gives_way_once_and_unblamed():
    known, plans = after(*(Failure("memory", 5, "OOM", (node,)) for node in "bbs"))
    assert [plan.action for plan in plans] == ["restart", "restart", "give_up"]
    assert known.active == ("a", "s", "c") and not any(plan.exclude for plan in plans)


def test_bad_data_is_skipped_up_to_a_limit_and_blames_nobody():
    known, plans = after(*bad_batch(1), *bad_batch(2), *bad_batch(3))
    assert known.skipped == (100, 200) and not any(plan.exclude for plan in plans)
    assert [plan.action for plan in plans] == ["restart"] * 5 + ["give_up"]


def test_a_spike_is_skipped_only_if_asked():
    assert (after(*bad_batch(1, True))[0].skipped, after(*bad_batch(1, True))[0].accepted) == ((), (100,))
    assert after(*bad_batch(1, True), skip_spikes=True)[0].skipped == (100,)


def test_a_suspect_batch_is_forgotten_once_the_run_is_past_it():
    known, _ = after(bad_batch(1)[0])
    assert known.suspect_batch == 100
    assert after(crash(1, "a"), known=known)[0].suspect_batch == 100
    assert after(crash(2, "a"), known=known)[0].suspect_batch is None


def test_errors_of_storage_use_no_budget_and_exclude_nobody():
    known, plans = after(*[Failure("storage", 5, "ESTALE", where="b")] * 30, crash(5, "a"), max_restarts=1)
    assert {plan.action for plan in plans} == {"restart"} and not any(plan.exclude for plan in plans)
    assert known.active == ("a", "s", "c")  # since it was always the same node


def test_a_missing_file_is_tried_on_a_spare_and_then_is_the_users():
    _, plans = after(*(Failure("bug", 5, "FileNotFoundError", where=node) for node in "bbs"))
    assert [plan.action for plan in plans] == ["restart", "restart", "give_up"]
    assert not any(plan.exclude for plan in plans)


def test_a_node_that_fails_to_join_is_excluded_only_the_second_time():
    absent = Failure("unfit", 0, "it never joined", ("b",), excused=("b",))
    known, (first,) = after(absent)
    _, (second,) = after(absent, known=replace(known, active=KNOWN.active, spares=KNOWN.spares))
    assert (first.exclude, second.exclude) == ((), ("b",))


class Simulation:
    """A run on a cluster. Its leaders share only the claims, which stand for the run folder."""

    STEPS = 100

    def __init__(self, seed, nodes):
        self.chance = chance = random.Random(seed)
        self.limits = replace(LIMITS, nodes=nodes, fewest=chance.choice([nodes, max(1, nodes // 2)]))
        self.spares, self.names = chance.choice([0, 1, 2, nodes]), map(str, itertools.count())
        self.bug = (chance.choice(["bug", "crash", "hang"]), chance.randrange(self.STEPS)) if seed % 2 else None
        self.excluded, self.guilty, self.claims = set(), set(), [self.new_job(RecoveryState())]
        self.step = self.shared = self.local = 0
        self.holders = []

    def new_job(self, known):
        names = tuple(itertools.islice(self.names, self.limits.nodes + self.spares))
        return replace(known, active=names[: self.limits.nodes], spares=names[self.limits.nodes :])

    def train(self, known):
        """Until the next fault, which in a third of the attempts comes before any step."""
        end = min(self.STEPS, self.step + self.chance.choice([0, 3, 30]))
        hits_bug = self.bug and self.step <= self.bug[1] < end
        end = self.bug[1] if hits_bug else end
        if end // 4 > self.step // 4:
            self.local, half = end // 4 * 4, len(known.active) // 2
            self.holders = [(node, known.active[i - half]) for i, node in enumerate(known.active)]
        self.shared, self.step = max(self.shared, end // 20 * 20), end
        return hits_bug

    def fault(self, known, hits_bug):
        """The groups of nodes that can still reach each other, and what they see."""
        chance, roster = self.chance, known.roster
        if hits_bug:
            return [roster], Failure(self.bug[0], self.step, "bug", known.active[:1] * (self.bug[0] != "bug"))
        kind = chance.choice(["crash", "hang", "unfit", "unknown", "paused", "power", "power", "split", "split"])
        if kind not in ("power", "split"):
            nodes = (chance.choice(known.active),) * (kind not in ("unknown", "paused"))
            self.guilty.update(nodes)
            return [roster], Failure(kind, self.step, kind, nodes)
        apart = set(chance.sample(roster, chance.choice([1, 1, len(roster) // 2 or 1, chance.randint(1, len(roster))])))
        return [[node for node in roster if node not in apart], *[sorted(apart)] * (kind == "split")], None

    def claim(self, last, groups, failure):
        """Each group tries by itself, in any order, and knows only the claim that it ran under."""
        plans, number = [], len(self.claims)
        self.chance.shuffle(groups)
        for group in groups:
            if share_of_vote(group, last.roster) == "minority":
                continue
            assert len(group) == max(map(len, groups)), "a smaller group outvoted a larger"
            lost = tuple(sorted(set(last.roster) - set(group)))
            known, plan = decide(last, failure or Failure("lost", self.step, "silent", lost), self.limits, number)
            if len(self.claims) == number:  # exclusive creation
                self.claims.append(known)
                self.guilty.update(lost if len(lost) <= max(1, len(last.roster) // 4) else ())
                assert plan.action != "restart" or set(known.roster) <= set(group)
                plans.append(plan)
        if not plans:  # SLURM or a survivor starts a new job
            known, plan = decide(last, Failure("unknown", self.step, "no word"), self.limits, number)
            self.claims.append(known)
            plans.append(plan if plan.action == "give_up" else replace(plan, action="new_job"))
        (plan,) = plans
        return plan

    def run(self):
        for _ in range(2000):
            last = self.claims[-1]
            assert self.limits.fewest <= len(last.active) <= self.limits.nodes
            assert len(set(last.roster)) == len(last.roster)
            hits_bug = self.train(last)
            if self.step == self.STEPS:
                return "finished"
            plan = self.claim(last, *self.fault(last, hits_bug))
            known = self.claims[-1]
            self.excluded = (self.excluded | set(plan.exclude)) - set(plan.release)
            if plan.action == "give_up":
                assert self.excluded <= self.guilty, "a node stays excluded for a bug"
                assert hits_bug or len(known.failures) > 2
                return "failed"
            if plan.action == "new_job":
                self.claims[-1] = known = self.new_job(known)
            elif len(known.active) == len(last.active):
                stayed = set(known.active)
                assert all(old == new for old, new in zip(last.active, known.active, strict=True) if old in stayed)
            if known.active != last.active:
                self.step = self.newest_step(known)
        raise AssertionError("the run never ends")

    def newest_step(self, known):
        """As the product's own catalog finds it, from what the nodes that are left hold."""
        present, ranks = set(known.roster), len(self.holders)
        held_files = {node: [] for node in present}
        for rank, nodes in enumerate(self.holders):
            part = replace(
                LISTING, step=self.local, ranks=ranks, files=(replace(FILE, rank=rank, name=file_name(rank)),)
            )
            for node in present.intersection(nodes):
                held_files[node].append({"part": part.plain(), "place": {"tier": "local"}})
        stored = [(Path(), replace(LISTING, step=self.shared))]
        catalog = Catalog(held_files, attempt=2)
        catalog.add_stored(stored)
        step = catalog.newest(set()).step
        survives = self.holders and all(present.intersection(nodes) for nodes in self.holders)
        assert step == max(self.shared, self.local if survives else 0), "a committed step is lost"
        if not survives:
            self.local, self.holders = 0, []
        return step


@pytest.mark.parametrize(("nodes", "runs"), [(1, 500), (2, 1000), (3, 1000), (8, 500), (64, 50), (2048, 4)])
def test_under_any_faults_one_attempt_counts_no_commit_is_lost_and_the_run_ends(nodes, runs):
    ends = []
    for seed in range(runs):
        simulation = Simulation(seed, nodes)
        ends.append(simulation.run())
        assert ends[-1] == "failed" or not simulation.bug
    assert "finished" in ends


def test_a_run_grows_back_by_whole_units_and_keeps_its_ranks():
    shrunk, limits = RecoveryState(active=("a", "b"), spares=("s",)), replace(LIMITS, nodes=6, unit=2)
    assert grow(shrunk, limits) == shrunk
    assert grow(replace(shrunk, spares=tuple("stu")), limits) == RecoveryState(tuple("abst"), ("u",))
    assert grow(replace(shrunk, spares=tuple("stuvw")), limits) == RecoveryState(tuple("abstuv"), ("w",))


def test_a_dispute_blames_nobody_and_what_follows_it_outlives_the_leader(tmp_path):
    dispute = Dispute(8, 3, (("share 0", ("a",), 1), ("share 0", ("b",), 2)))
    disputed, (plan,) = after(Failure("disputed", 7, "they differ", ("a",), dispute=dispute))
    assert (disputed.active, disputed.spares, plan.exclude) == (("s", "b", "c"), ("a",), ())
    decided, (plan,) = after(Failure("miscomputed", 7, "b is wrong", ("b",), tainted=(2, 3)), known=disputed)
    assert (decided.active, decided.dispute, plan.exclude) == (("s", "a", "c"), None, ("b",))
    assert [decided.is_tainted(*key) for key in ((1, 3), (1, 4), (2, 7), (3, 7))] == [False, True, True, False]

    (run := RunFolder(tmp_path)).make()
    for number, state in enumerate((disputed, decided), 1):
        claims.make(run, claims.Claim(number, recovery=state))
    assert [claim.recovery for claim in claims.newest_first(run)] == [decided, disputed]


@pytest.mark.parametrize("later", [Failure("lost", 7, "gone", ("s",)), Failure("unfit", 7, "unkillable", ("a",))])
def test_a_wrong_node_leaves_whatever_else_fails_with_it(later):
    found = Failure("miscomputed", 7, "b is wrong", ("b",), tainted=(2, 3), wrong=("b",))
    state, (plan,) = after(superseding(later, found), known=replace(KNOWN, spares=("s", "t")))
    assert "b" not in state.roster and state.is_tainted(2, 4)
    assert (plan.action, plan.exclude) == ("restart", (*later.nodes, "b"))
