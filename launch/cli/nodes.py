"""List, exclude or release nodes. Runs that use the exclusion list keep off the nodes in it."""

import getpass
import time
from argparse import ArgumentParser
from pathlib import Path

from keepstep.errors import UserError, suggest
from keepstep.launch.records import configs
from keepstep.launch.records.exclusions import NODE_NAME, Entry, default_file, editing, file_of, read
from keepstep.run.folder import RunFolder
from keepstep.utils import units

EXAMPLES = ['exclude gpu07 gpu08 --for 2d --reason "ECC errors"', "release gpu07", "list"]


def command(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("action", choices=("list", "exclude", "release"))
    parser.add_argument("nodes", nargs="*", metavar="NODE", help="a node's full name")
    parser.add_argument("--for", dest="duration", default="7d", help="how long to exclude; default: 7d")
    parser.add_argument("--reason", default="no reason given", help="shown in the list")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--file", type=Path, help="the list; default: ~/.local/state/keepstep/exclusions.json")
    which.add_argument("--run", type=Path, help="use this run's list")
    args = parser.parse_args(argv)
    file = file_of(run := RunFolder.open(args.run), configs.read(run)) if args.run else args.file or default_file()
    nodes = [node for text in args.nodes for node in text.split(",")]
    if bool(nodes) == (args.action == "list") or not all(map(NODE_NAME.fullmatch, nodes)):
        raise UserError("Write `keepstep nodes list`, or name each node in full: `keepstep nodes exclude gpu07 gpu08`.")
    try:
        seconds = units.seconds(args.duration)
    except ValueError as error:
        raise UserError(f"--for {args.duration} {error}.") from None
    if nodes:
        with editing(file) as entries:
            for node in nodes:
                if args.action == "exclude":
                    entries[node] = Entry(time.time(), time.time() + seconds, args.reason, getpass.getuser(), True)
                elif not entries.pop(node, None):
                    raise UserError(f"{node} is not excluded in {file}.{suggest(node, entries)}")
    entries = read(file)
    print(f"{file}: {len(entries) or 'no'} excluded {'node' if len(entries) == 1 else 'nodes'}")
    for node, entry in sorted(entries.items()):
        print(f"{node}  for {units.show_seconds(entry.until - time.time())} more  by {entry.by}: {entry.evidence}")
