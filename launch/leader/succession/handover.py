"""Helpers for a change of leader: deciding to resign, inviting agents, adopting workers and unwritten records."""

import heapq
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from keepstep.launch.leader.state.nodes import Nodes, order_of
from keepstep.protocol import messages
from keepstep.protocol.channel import Address, Channel
from keepstep.run.files import JsonDict
from keepstep.utils import threads

log = logging.getLogger(__name__)

_ASKED = 8  # how many other nodes are asked to probe their storage


def others_have_better_storage(nodes: Nodes, own: str, stalled: bool) -> bool:
    """Whether most other nodes can read and write the run folder, while this one cannot.

    `stalled` is True if the leader's write of the record hangs. This node then counts as failing even if its probe
    passes, since the hang may affect only one file.
    """
    others = [node for node in nodes.in_order() if node != own][:_ASKED]
    if not others:
        return False
    probes = nodes.poll((own, *others), messages.ProbeStorage())
    working = {node for node, probe in probes.items() if not (probe.reading or probe.writing)}
    log.info("The run folder works on %s, of %s.", sorted(working), [own, *others])
    return (stalled or own not in working) and len(working - {own}) > len(others) / 2


def invite(
    addresses: Mapping[str, Address], secret: bytes, seconds: float, invitation: messages.Invitation
) -> set[str]:
    """Tells these nodes who the new leader is, since they may be unable to read that from the run folder.

    Returns at once, with a set to which background threads add each node that they reach.
    """
    answered: set[str] = set()

    def tell(node: str) -> None:
        try:
            channel = Channel.connect(addresses[node], secret, seconds)
            with channel.socket:
                channel.post(invitation)
        except OSError as error:
            log.info("%s does not take its invitation: %s.", node, error)
        else:
            answered.add(node)

    for node in addresses:
        threads.background(tell, node)
    return answered


def adoptable(nodes: Nodes, active: Sequence[str], replies: Mapping[str, messages.Running]) -> messages.Running | None:
    """Returns the attempt that the previous leader left running, if it can continue. Otherwise kills its workers.

    It cannot continue if the previous leader sent a result, such as that of a save, to only some of the nodes.
    """
    views = {(reply.attempt, reply.can_go_on, reply.answers) for reply in replies.values()}
    all_agree = len(replies) == len(active) and len(views) == 1
    if all_agree and replies[active[0]].can_go_on and not nodes.are_guests(nodes.members):
        return replies[active[0]]
    nodes.poll(nodes.members, messages.Halt())
    return None


def share(nodes: Nodes, own: str, entry: messages.KeepEntry) -> None:
    """Sends a copy of an unwritten entry to two other nodes and to the leader's own agent.

    That agent keeps running if the leader resigns.
    """
    others = heapq.nsmallest(2, (member for member in nodes.members.values() if member.name != own), key=order_of)
    for position, node in enumerate([*(member.name for member in others), own]):
        nodes.tell(node, replace(entry, is_first_keeper=position == 0))


def unwritten(nodes: Nodes) -> list[JsonDict]:
    """The rows and events that the previous leader may not have written, from the agents' copies.

    They are deduplicated and sorted by time.
    """
    replies = nodes.poll(nodes.in_order(), messages.GetBacklog())
    kept = (entry for reply in replies.values() for entry in reply.entries)
    distinct = {(entry["time"], entry.get("kind")): entry for entry in kept}
    return sorted(distinct.values(), key=lambda entry: entry["time"])
