"""`keepstep.FrameworkSession`: the session of a loop that belongs to a framework. See docs/reference/adapters.md.

An adapter names the framework's objects, lets the session iterate its loader, and says where a step ends.
"""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from keepstep import proof
from keepstep.attached import forgotten, generators
from keepstep.attached.link import Framework, RunLink
from keepstep.attached.metrics import RESERVED
from keepstep.attached.session import AttachedSession, check_objects
from keepstep.checkpoint import tree
from keepstep.errors import UserError
from keepstep.protocol import messages
from keepstep.worker import hosting

_OPT_OUT = "To run the script with only its own checkpoints, set script.attach=never"


class FrameworkSession(AttachedSession):
    def __init__(self, host: hosting.Host, name: str, is_asked_for: bool) -> None:
        super().__init__({})
        self._host, self._name, self._is_asked_for = host, name, is_asked_for
        self._batches.ranks = host.start.ranks
        self._knows_place = self._knows_epoch = True
        self._row: dict[str, Any] | None = None  # the metrics of a step that is computed, and has not ended
        self._is_between_steps = False
        self._own_objects: list[Any] = []
        self._guests: dict[str, Any] = {}  # what the script has given to `attach` inside the loop, until it is checked
        self._guest_metrics: dict[str, Any] = {}

    @classmethod
    def open(cls, name: str) -> Self | None:
        """None outside a run. `name` says in messages what is attached, as in "Lightning's Trainer"."""
        return cls(hosting.host, name, is_asked_for=True) if hosting.host else None

    @property
    def ranks(self) -> int:
        return self._host.start.ranks

    @property
    def is_resuming(self) -> bool:
        """The run has a checkpoint, so the framework must not load one of its own."""
        return self._host.start.resuming

    @property
    def is_attached(self) -> bool:
        return self._link is not None

    @property
    def is_extended(self) -> bool:
        """The run had finished, and is to train on."""
        return self._reopened_at is not None

    @property
    def place(self) -> tuple[int, int]:
        """The epoch, and the number of its batches that have been taken."""
        return self._batches.epoch, self._batches.taken

    def identify(self, *facts: object) -> None:
        """For a training that is attached unasked. Takes plain data that tells it from the script's other ones."""
        self._loop_state.training = proof.hash_of(facts)

    def restore(
        self, objects: Mapping[str, Any], loop: Any, first_step: int = 0, searched: Mapping[str, Any] | None = None
    ) -> bool:
        """Attaches the objects and `loop`, the framework's counters, and restores them if the run has a checkpoint.

        If it has none, steps count on from `first_step`. `searched` are the framework's other objects, such as its
        callbacks, in which to look for modules that change. Returns False if it has declined, or if the script has
        called `attach` by itself.
        """
        if self._host.session:
            return False
        check_objects(dict(objects))
        try:
            for name, obj in {**objects, "loop": loop}.items():
                tree.encode(obj.state_dict(), (name,), {})
        except UserError as error:
            self.decline(str(error).partition(". Use ")[0])
            return False
        self._objects, self._loop_state.framework = dict(objects), loop
        self._own_objects = list((searched or {}).values())
        if self._host.placement.rank == 0 and not self.is_resuming:
            self._host.client.event("attached", f"Attached {self._name}: {', '.join(objects)}.", names=list(objects))
        self._host.connect(self, Framework(first_step, searched or {}))
        self._check_training()
        return True

    def reload(self, with_objects: bool) -> None:
        """Undoes what the framework has done since `restore`, to the loop, the generators and perhaps the objects.

        All ranks must call it. The objects are loaded if any rank asks for that.
        """
        if any(self.sum_over_ranks([with_objects])):
            self._run.state.load()
        else:
            self._loop_state.load_state_dict(self._loop_state.last_loaded)

    def decline(self, reason: str) -> None:
        """Says why the training cannot be followed. That is an error if it has been asked for, or followed before."""
        if self._is_asked_for:
            raise UserError(f"keepstep cannot attach {self._name}: {reason}.")
        if self.is_resuming and not self._host.session:
            raise UserError(f"The run has a checkpoint, but cannot attach {self._name}: {reason}. {_OPT_OUT}.")
        self.warn(
            f"keepstep has not attached {self._name}: {reason}. It runs unchanged, with only its own checkpoints."
        )

    def warn(self, text: str) -> None:
        self._host.client.event("warning", text)

    def batches_of(self, loader: Iterable[Any], reads_ahead: bool = False) -> Iterator[Any]:
        """Opens the loader, and returns the rest of this epoch's batches. The framework calls `set_epoch` itself.

        Set `reads_ahead` if the framework fetches one batch more than it has trained on.
        """
        self._batches.open(loader)
        return self._read_ahead() if reads_ahead else self._batches.rest_of_pass()

    def end_epoch(self) -> None:
        self._batches.end_epoch()

    def move_to(self, epoch: int, taken: int) -> None:
        """Makes the data go on at this place, of which nothing else is known."""
        self._batches.move_to(epoch, taken)

    def reopen(self, loaders: Iterable[Any]) -> None:
        """Starts the persistent workers of loaders that were read before the restart, and undoes the seeds' draws."""
        with generators.preserved():
            for loader in loaders:
                if getattr(loader, "persistent_workers", False):
                    iter(loader)

    def step_computed(self, **metrics: Any) -> None:
        """Follows an update. Callbacks, an evaluation and a save may come before `end_computed_step`."""
        self._row = metrics
        self.show_progress()

    def show_progress(self) -> None:
        """Gives the framework's work between two steps another 30 minutes before it counts as hung."""
        if self._link:
            self._is_between_steps = True
            self._host.client.mark_if_slow("callbacks")

    def end_computed_step(self, logged: Mapping[str, Any] | None = None) -> None:
        """Call it on all ranks, wherever the framework is about to fetch a batch. It ends a step, if one is computed.

        Those of the `logged` values that are numbers become metrics too.
        """
        if not self._link:
            return
        if self._is_between_steps:
            self._is_between_steps = False
            self._mark(self._phase)
        if self._row is None:
            return
        self._check_guests()
        logs = {name: value for name, value in (logged or {}).items() if name not in RESERVED and _is_number(value)}
        row, self._row, self._guest_metrics = logs | self._row | self._guest_metrics, None, {}
        try:
            self.end_step(**row)
        except UserError as error:
            raise UserError(f"{error} {_OPT_OUT}.") from error

    def sum_over_ranks(self, values: list[float]) -> list[float]:
        with self._run.pace.paused():
            return self._run.session.world.sum_over_ranks(values)

    def finish(self) -> None:
        super().finish()
        if not self._is_asked_for:
            self._mark("unwatched")

    def guest(self, objects: dict[str, Any]) -> AttachedSession:
        """The session that `attach` returns to one of the framework's callbacks."""
        self._guests |= objects
        return _Guest(self, objects)

    def note_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._guest_metrics |= {name: value for name, value in metrics.items() if name != "loss"}

    @property
    def _run(self) -> RunLink:
        assert self._link
        return self._link

    def _check_training(self) -> None:
        """A restarted script may skip the training that the run has finished. Its next one must not get that state."""
        is_another = self._loop_state.last_loaded.get("training") not in (None, self._loop_state.training)
        if is_another and self._was_finished and not self._is_asked_for:
            cause = (
                "an error: the run's checkpoint is of a finished training, and the script has now begun another. "
                "From here on it runs unchanged, with only its own checkpoints"
            )
            self._host.client.report_and_wait(messages.WorkerError(cause, ends_attaching=True))

    def _read_ahead(self) -> Iterator[Any]:
        batches, rest = self._batches, self._batches.rest_of_pass()
        before = None  # no step ends while the framework holds the first batch
        is_fetched_again = self.is_resuming and batches.taken > 0
        for batch in rest:
            batches.held_back = before
            if is_fetched_again:  # it is in the fingerprint of the last step before the restart
                batches.drawn.clear()
                is_fetched_again = False
            yield batch
            before = batches.present_state()

    def _check_guests(self) -> None:
        guests, self._guests = self._guests, {}
        saved = forgotten.ids_within(self._run.state.objects) | set(map(id, self._own_objects)) if guests else set()
        if unsaved := [name for name, obj in guests.items() if not forgotten.is_among(obj, saved)]:
            raise UserError(
                f"attach was called inside {self._name}, which is attached already, and cannot add {unsaved[0]}. "
                f"Remove that call, and write keepstep.attach_trainer(trainer, {unsaved[0]}=...) before the training."
            )


class _Guest(AttachedSession):
    """Passes on metrics, and leaves the saving to the framework's session."""

    def __init__(self, owner: FrameworkSession, objects: dict[str, Any]) -> None:
        super().__init__(objects)
        self._owner, self._step = owner, owner.step

    def end_step(self, **metrics: Any) -> None:
        super().end_step(**metrics)
        self._owner.note_metrics(metrics)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,))
