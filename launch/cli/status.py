"""Show the state, progress and incidents of a run, or a table for a folder of runs."""

import json
import sys
import time
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from keepstep.launch.monitoring import format, prometheus, storage_status, sweep
from keepstep.launch.monitoring.status import describe_watched, runs_in
from keepstep.launch.records import configs, jobs
from keepstep.launch.schedulers.liveness import JobWatch
from keepstep.run.folder import RunFolder

EXAMPLES = ["runs/demo --watch", "runs --json"]


def command(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a folder of them")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", dest="form", action="store_const", const="json", help="for scripts")
    forms.add_argument("--prometheus", dest="form", action="store_const", const="prometheus", help="for node_exporter")
    parser.add_argument("--watch", action="store_true", help="refresh until the run ends")
    args = parser.parse_args(argv)
    path, form, watch = args.run, args.form, args.watch
    single, runs = storage_status.read(path, lambda: (RunFolder(path).exists(), runs_in(path)), watch)
    watches = {run: JobWatch(run) for run in runs}
    settings = storage_status.read(
        path, lambda: [] if single else sweep.differences([configs.read(run) for run in runs]), watch
    )
    while True:
        states = [storage_status.read(run.path, partial(describe_watched, run, watches[run]), watch) for run in runs]
        if form == "json":
            print(json.dumps(states[0] if single else states, indent=None if watch else 2), flush=True)
        elif form == "prometheus":
            print(prometheus.text(states), end="", flush=True)
        else:
            if watch:
                print("\x1b[H\x1b[J" if sys.stdout.isatty() else "\n", end="")  # clears a terminal
            print(format.summary(states[0]) if single else format.runs(path.resolve(), states, settings), flush=True)
        if not watch or all(each["state"] in jobs.ENDED for each in states):
            return
        time.sleep(2)
