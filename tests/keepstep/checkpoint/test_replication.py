from keepstep.checkpoint.replication import Held, Replication
from keepstep.utils.units import Every


def vote(ranks, step, now):
    objections = set().union(*(rank.objections(step, now, fits=True) for rank in ranks))
    for rank in ranks:
        rank.count(objections, now)
    return "wait peer" not in objections


def test_the_last_step_stays_until_the_next_has_arrived_from_all_nodes():
    ranks = [Replication(Every(steps=1), 1, 4, 0, Held((1, 4), 0)) for _ in range(2)]
    assert vote(ranks, 5, 1)
    for rank in ranks:
        rank.begin((2, 5), 1, 1)
    ranks[0].hear(True, 0)
    assert not vote(ranks, 6, 2) and [rank.slots for rank in ranks] == [{0, 1}] * 2
    ranks[1].hear(False, 0)
    assert not vote(ranks, 7, 3) and [rank.slots for rank in ranks] == [{0}] * 2

    assert vote(ranks, 8, 4)
    for rank in ranks:
        rank.begin((2, 8), 2, 4)
        rank.hear(True, 0)
    assert vote(ranks, 9, 5) and [rank.kept for rank in ranks] == [Held((2, 8), 2)] * 2


def test_the_automatic_cadence_keeps_the_slowest_node_within_its_share_of_the_network():
    ranks = [Replication(Every(auto=True), 0.1, 0, 0, None) for _ in range(2)]
    for rank, seconds in zip(ranks, (1, 3), strict=True):
        rank.begin((1, 1), 0, now=100)
        rank.hear(True, seconds)
    assert not vote(ranks, 2, 129) and vote(ranks, 3, 130)
