"""Turns the state dicts of a script's objects into shards for a snapshot, and restores them from a checkpoint.

A DTensor or a partition is saved as its shards. A plain tensor is *replicated* if its hash is the same on all ranks,
and then one rank saves it. Otherwise each rank saves its own. The hashes are compared at every snapshot.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from keepstep import proof
from keepstep.attached import optimizers, sharding
from keepstep.attached.new_settings import BuiltSettings
from keepstep.attached.sharding import is_sharded, local_part, shards_of
from keepstep.checkpoint import load, objects, restore, tree
from keepstep.checkpoint.partition import Partition
from keepstep.checkpoint.progress import Progress
from keepstep.checkpoint.shards import TensorShard
from keepstep.checkpoint.snapshot import has_nan, is_finite
from keepstep.errors import UserError
from keepstep.run.files import JsonDict
from keepstep.session import WorkerContext
from keepstep.utils.garbage import collector_paused

_LEAST_INDEX_BYTES = 2**16
_on_meta = partial(objects.empty, device="meta")


class ObjectState:
    """The state of a script's attached objects on one rank. All ranks must call `refresh` and `load` together."""

    def __init__(self, attached: Mapping[str, Any], worker: WorkerContext, clones_buffers: bool = False) -> None:
        """Set `clones_buffers` if a snapshot overlaps the next forward pass, which may write to module buffers."""
        self._clones_buffers = clones_buffers
        self._objects: dict[str, Any] = {}
        self._worker, self._world = worker, worker.world
        self.optional: dict[str, Any] = {}  # objects that `load` adds if the checkpoint holds them
        self._positions: dict[str, dict[int, int]] = {}  # by optimizer: where each saved parameter is now
        self._replicated: dict[str, int] = {}  # by the name of a replicated tensor: the rank that saves it
        # Tensors that have ever differed between ranks. Each rank keeps saving its own copy, even if they are equal
        # again.
        self._ever_own: set[str] = set()
        self._at_attach: set[str] = set()  # the tensors that exist before any step
        self._infinite: set[str] = set()  # the tensors that already held an infinity or a NaN at `attach`
        self._nan: set[str] = set()  # those of `_infinite` that hold a NaN
        self.final_attempt: int | None = None  # the attempt that saved the loaded checkpoint, if `finish` saved it
        self._layout: object = None
        self._parameter_names: dict[str, list[str | None]] = {}
        self._index = torch.empty(0, dtype=torch.uint8)
        self._shards: list[TensorShard] = []
        self.setup = proof.hash_of(worker.start.expected.get("setup"))  # of the run's ranks, arguments and code
        self._built = BuiltSettings(attached)
        for name, obj in attached.items():
            self.add(name, obj)

    @property
    def objects(self) -> dict[str, Any]:
        """The script's objects."""
        return {name: obj for name, obj in self._objects.items() if name != objects.INTERNAL}

    def add(self, name: str, obj: Any) -> None:
        """Saves the object from now on. Raises UserError for state that a checkpoint cannot hold."""
        self._objects[name] = obj
        tensors: dict[str, Tensor] = {}
        tree.encode(obj.state_dict(), (name,), tensors)
        infinite = {key for key, tensor in tensors.items() if not is_finite(local_part(tensor))}
        self._at_attach |= tensors.keys()
        self._infinite |= infinite
        self._nan |= {key for key in infinite if has_nan(local_part(tensors[key]))}
        self._check_sharded(tensors)

    def state(self) -> list[TensorShard]:
        """What this rank saves, as of the last `refresh`."""
        return self._shards

    def restored(self, updates: int) -> None:
        """Does nothing: the objects' state dicts already hold their step counts."""

    @collector_paused()
    def refresh(self) -> int | None:
        """Reads the state dicts again, and decides which shards this rank saves.

        If the shards' sizes have changed on any rank, returns the new number of values over all ranks, and else None.
        """
        root, tensors = self._collect()
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
        groups = [len(obj.param_groups) for obj in self._objects.values() if isinstance(obj, torch.optim.Optimizer)]
        layout = groups, [(name, tensor.dtype, tensor.shape, is_sharded(tensor)) for name, tensor in tensors.items()]
        if layout != self._layout:
            self._parameter_names = optimizers.parameter_names(self._objects)
        text = self._index_text(root, tensors)
        is_outdated = layout != self._layout or len(text) > len(self._index)
        digest = 0 if is_outdated else self._digest_of_replicated(tensors)
        *digests, outdated = self._world.sum_over_ranks(self._one_hot(digest), [is_outdated])
        has_changed = bool(outdated) or len(set(digests)) > 1
        if has_changed:
            self._check_sharded(tensors)
            self._find_replicated(tensors)
            self._layout = layout
            text = self._index_text(root, tensors)
        if len(text) > len(
            self._index
        ):  # leave the index room to grow, since a change of size reallocates the snapshots
            self._index = torch.empty(max(_LEAST_INDEX_BYTES, 2 << len(text).bit_length()), dtype=torch.uint8)
        self._index.copy_(torch.frombuffer(bytearray(text.ljust(len(self._index))), dtype=torch.uint8))
        self._shards = self._own_shards(self._with_cloned_buffers(tensors) if self._clones_buffers else tensors)
        return (
            int(self._world.sum_over_ranks([sum(shard.box.volume for shard in self._shards)])[0])
            if has_changed
            else None
        )

    def digests(self) -> dict[str, str]:
        """A hash of this rank's part of each of the script's objects."""
        result = {}
        for name, obj in self.objects.items():
            tensors: dict[str, Tensor] = {}
            plain = tree.encode(obj.state_dict(), (name,), tensors)
            parts = [plain, *map(sharding.local_digest, tensors.values())]
            result[name] = xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())
        return result

    @collector_paused()
    def load(self) -> Progress:
        """Restores the objects from the checkpoint that the leader has chosen."""
        client, secret, rank = self._worker.client, self._worker.run.secret(), self._world.rank
        manifest, readers = restore.open_files(None, client, secret, own_file=True)
        index = objects.read_index(readers[0])
        nodes = tree.tensor_nodes(index["tree"])
        self._match_names([name for name, _ in index["tree"]["items"]])
        self._add_groups(index)
        # The same size lets the snapshots in memory stay.
        self._index = torch.empty(objects.index_size(readers[0]), dtype=torch.uint8)
        self._positions = optimizers.positions(index.get("parameters", {}), optimizers.parameter_names(self._objects))
        for name, node in index["tree"]["items"]:
            if hasattr(self._objects[name], "prepare_to_load"):
                self._objects[name].prepare_to_load(tree.decode(node, _on_meta))
        templates = self._collect()[1]
        tensors = {node["name"]: self._target(node, templates) for node in nodes}
        filled = {name: tensor for name, tensor in tensors.items() if tensor.numel()}

        # Each rank loads only the tensors that it would save, since those are in its own node's memory. It then
        # broadcasts them to the other ranks.
        plain = {name: tensor for name, tensor in filled.items() if not is_sharded(tensor)}
        owners = _share_out({name: t for name, t in plain.items() if name not in index["own"]}, self._world.size)
        mine = {name: tensor for name, tensor in filled.items() if owners.get(name, rank) == rank}
        shards = [shard for name, t in mine.items() for shard in shards_of(objects.stored_name(name, index), t)]
        if not load.holds_all(readers[0], shards):
            readers += restore.open_files(load.rows_of(shards), client, secret, own_file=False)[1]
        load.fill(shards, readers[1:] or readers)
        restore.report(readers, client)
        for name, owner in owners.items():
            self._world.broadcast(tensors[name], owner)
        for tensor in filter(sharding.is_dtensor, filled.values()):
            sharding.copy_to_replicas(tensor)

        self._ever_own, self.final_attempt = index["own"], manifest.attempt if manifest.final else None
        states = tree.decode(index["tree"], lambda node: tensors[node["name"]])
        saved_groups = {
            name: optimizers.saved_groups(self._objects[name], states[name], moved)
            for name, moved in self._positions.items()
        }
        self._give_back(states, is_new_rank=rank >= manifest.ranks)
        is_changed_run = index.get("setup", self.setup) != self.setup
        changes = self._built.apply(index["built"], saved_groups) if is_changed_run else {}
        for name in self._built.incomparable if rank == 0 else ():
            text = (
                f"The script has built {name} from other parts than before. Its saved settings apply, and no new one."
            )
            client.event("warning", text)
        for name, keys in changes.items():
            if rank == 0:
                text = f"The script has built {name} with another {', '.join(keys)}, which applies from here on."
                client.event("setting_changed", text, object=name, keys=keys)
        if manifest.ranks != self._world.size and rank == 0:
            client.event("warning", _what_is_lost(manifest.ranks, self._world.size, index["own"]))
        return Progress(manifest.step, manifest.samples, manifest.updates)

    def _add_groups(self, index: JsonDict) -> None:
        names, built = index.get("parameters", {}), json.loads(index.get("built", "{}"))
        for name, node in index["tree"]["items"]:
            if name in names and name in built and isinstance(self._objects[name], torch.optim.Optimizer):
                optimizers.add_groups(self._objects, name, tree.decode(node, _on_meta), names, len(built[name]))

    def _collect(self) -> tuple[JsonDict, dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        items = [[name, tree.encode(obj.state_dict(), (name,), tensors)] for name, obj in self._objects.items()]
        return {"type": "dict", "items": items}, tensors

    def _with_cloned_buffers(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        modules = [obj for obj in self._objects.values() if isinstance(obj, nn.Module)]
        buffers = {buffer.data_ptr() for module in modules for buffer in module.buffers() if not is_sharded(buffer)}
        return {name: t.clone() if not is_sharded(t) and t.data_ptr() in buffers else t for name, t in tensors.items()}

    def _index_text(self, root: JsonDict, tensors: Mapping[str, Tensor]) -> bytes:
        own = [name for name, tensor in tensors.items() if name not in self._replicated and not is_sharded(tensor)]
        return json.dumps(
            {
                "rank": self._world.rank,
                "own": own,
                "tree": root,
                "parameters": self._parameter_names,
                "built": self._built.text,
                "setup": self.setup,
            }
        ).encode()

    def _one_hot(self, value: int) -> list[float]:
        return [value if rank == self._world.rank else 0 for rank in range(self._world.size)]

    def _digest_of_replicated(self, tensors: Mapping[str, Tensor]) -> int:
        if self._world.size == 1:
            return 0
        digests = [sharding.digest(tensors[name]) for name in self._replicated]
        return xxhash.xxh3_64_intdigest(repr(digests).encode()) % 2**52  # exact as a float

    def _find_replicated(self, tensors: Mapping[str, Tensor]) -> None:
        """Finds the plain tensors that are equal on all ranks, and assigns each to the one rank that saves it."""
        plain = {name: t for name, t in tensors.items() if not is_sharded(t) and name not in self._ever_own}
        digests = {name: sharding.digest(tensor) for name, tensor in plain.items()}
        first = self._world.broadcast_json(digests)
        differing = self._world.sum_over_ranks([digests.get(name) != digest for name, digest in first.items()])
        names = [name for name, count in zip(first, differing, strict=True) if not count]
        self._replicated = _share_out({name: plain[name] for name in names}, self._world.size)
        self._ever_own |= plain.keys() - self._replicated.keys()

    def _own_shards(self, tensors: Mapping[str, Tensor]) -> list[TensorShard]:
        rank = self._world.rank
        shards = [objects.whole(objects.index_name(rank), self._index)]
        for name, tensor in tensors.items():
            is_own = name not in self._replicated and not is_sharded(tensor)
            if self._replicated.get(name, rank) != rank:
                continue
            may_be_nan = name in self._nan or name.startswith(f"{objects.INTERNAL}/")
            for shard in shards_of(f"rank-{rank}/{name}" if is_own else name, tensor):
                shards.append(replace(shard, may_be_infinite=name in self._infinite, may_be_nan=may_be_nan))
        # Widest dtype first, so that each shard is aligned in the file.
        return sorted(shards, key=lambda shard: -shard.tensor.dtype.itemsize)

    def _match_names(self, saved: list[str]) -> None:
        for name in saved:
            if name in self.optional and name not in self._objects:
                self.add(name, self.optional[name])
        if set(saved) - set(self._objects):
            then, now = (sorted(set(names) - {objects.INTERNAL}) for names in (saved, self._objects))
            raise UserError(f"The checkpoint holds {then}, but the script attaches {now}. Attach the same names.")
        if new := sorted(set(self._objects) - set(saved)):
            self._worker.client.event("warning", f"The checkpoint lacks {', '.join(new)}, which begins anew here.")

    def _check_sharded(self, tensors: Mapping[str, Any]) -> None:
        """Raises UserError for a DTensor that could be saved, but could not be loaded again."""
        for name, tensor in tensors.items():
            if not sharding.is_dtensor(tensor):
                continue
            shards_of(name, tensor)
            if tensor.device_mesh.size() != self._world.size:
                raise UserError(f"{name} is a DTensor on only some of the ranks. Its mesh must span all of them.")
            if name not in self._at_attach and self._parameter_like(name, tuple(tensor.shape)) is None:
                raise UserError(
                    f"{name} is a DTensor that did not exist at `attach`, so its layout cannot be restored."
                )

    def _parameter_like(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        """The parameter that the optimizer's state tensor `name` belongs to. None unless both have the same shape."""
        owner, _, key = name.partition("/")
        parameter = optimizers.parameter_of(self._objects[owner], key, self._positions.get(owner))
        return parameter if parameter is not None and parameter.shape == shape else None

    def _target(self, node: JsonDict, templates: Mapping[str, Any]) -> Any:
        """The tensor to load into. It is laid out like the object's own, or like the parameter that it belongs to."""
        name, shape = node["name"], tuple(node["shape"])
        owner, parameter = self._objects[name.partition("/")[0]], self._parameter_like(name, shape)
        template = templates.get(name) if parameter is None else parameter
        is_weight = isinstance(owner, nn.Module) and not name.endswith("_extra_state")
        if template is not None and (is_weight or isinstance(template, Partition)):
            if template.shape != shape:
                raise UserError(f"{name} has the shape {tuple(template.shape)}, but in the checkpoint it has {shape}.")
            if isinstance(template, Partition) or template.dtype == getattr(torch, node["dtype"]):
                return template
        if template is not None and template.shape == shape and is_sharded(template):
            return torch.empty_like(template.detach(), dtype=getattr(torch, node["dtype"]))
        if node["sharded"] and template is None:
            raise UserError(f"{name} was saved as a DTensor. Create it before `attach`, so that its layout is known.")
        return objects.empty(node, node["device"] if torch.cuda.is_available() else "cpu")

    def _give_back(self, states: Mapping[str, Any], is_new_rank: bool) -> None:
        if is_new_rank:  # a rank that the checkpoint lacks must not draw the same numbers as the rank it copies
            del states[objects.INTERNAL]["generators"]
        positions, self._positions = self._positions, {}
        for name, obj in self._objects.items():
            try:
                if name in states and isinstance(obj, torch.optim.Optimizer):
                    optimizers.load(obj, states[name], positions.get(name))
                elif name in states:
                    obj.load_state_dict(states[name])
            except (RuntimeError, ValueError, KeyError) as error:
                raise UserError(f"{name} does not take its saved state: {' '.join(str(error).split())}") from error


def _share_out(tensors: Mapping[str, Tensor], ranks: int) -> dict[str, int]:
    """Gives each tensor to one rank, so that all get about as many bytes. All ranks get the same answer."""
    owners, loads = {}, [0] * ranks
    for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += tensors[name].nbytes
    return owners


def _what_is_lost(saved_ranks: int, ranks: int, own: set[str]) -> str:
    names = sorted(name for name in own if not name.startswith(f"{objects.INTERNAL}/"))
    listed = "".join(f", {name}" for name in names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return (
        f"The checkpoint has {saved_ranks} {'ranks' if saved_ranks > 1 else 'rank'}, and this attempt {ranks}. "
        f"What each rank has of its own cannot be "
        f"divided anew: its random generators{listed}. So the result differs from here on."
    )
