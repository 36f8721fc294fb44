from keepstep.checkpoint.manifest import File, Manifest, file_name
from keepstep.launch.recovery.catalog import Catalog


def held(step, rank):
    file = File(file_name(rank), rank, 8, 8, "", {"2": [rank, rank + 1]})
    return {"part": Manifest("run", 1, step, 0, 0, False, 2, 1, {}, (file,)).plain(), "place": {"tier": "local"}}


def test_a_step_with_replicas_is_not_pruned_for_a_newer_one_without():
    held_files = {node: [held(4, 0), held(4, 1), held(8, rank)] for rank, node in enumerate("ab")}
    catalog = Catalog(held_files, attempt=2)
    assert (catalog.newest(set()).step, catalog.best_on_disk(set())) == (8, (1, 4))
    assert Catalog({"a": held_files["a"]}, attempt=2).newest(set()).step == 4


def test_a_worker_hears_only_of_the_files_that_hold_its_rows():
    catalog = Catalog({"a": [held(4, 0)], "b": [held(4, 1)]}, attempt=2)
    places = catalog.source((1, 4), "a", {"2": [1, 2]}, {"b": ("b", 1)})["places"]
    assert {name: [place["node"] for place in found] for name, found in places.items()} == {file_name(1): ["b"]}
