"""Strikes one run with random faults, and compares its end with that of an undisturbed run."""

import argparse
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from keepstep.run import journal
from tests import saboteurs
from tests.flaky_fs import Mount
from tests.harness import Run, keepstep
from tests.soak.faults import Faults

NODE_TIMEOUT = 4
PATIENCE = 180  # seconds without new steps after a fault is mended, before the run counts as needing a person
NEW_STEPS = 3
COMMON = "train.steps=1000000", "optim.warmup_steps=10", "eval.every=50"
SOAKED = (
    *("launcher.nodes=3", "launcher.spares=1", f"recovery.node_timeout={NODE_TIMEOUT}s", "recovery.hang_timeout=6s"),
    *("checkpoint.memory.every=1", "checkpoint.local.every=4", "checkpoint.shared.every=3"),
)

# Slower steps keep the undisturbed run short, and a file asks for one NaN.
SABOTEUR = """
def is_ordered():
    time.sleep(0.15)
    order = Path(f"{home}/nan-{{os.getpid()}}")
    return order.exists() and not order.unlink()
"""


class Soak:
    def __init__(self, home, mount, seed):
        self.run = Run(home / "soaked", *COMMON, *SOAKED, f"data.cache_dir={mount.path}/cache", shared=mount.path)
        self.run.plant(SABOTEUR.format(home=self.run.home) + saboteurs.bad_values("is_ordered()", saboteurs.NAN_LOSS))
        self._chance = random.Random(seed)
        self._faults = Faults(self.run, mount, self._chance, NODE_TIMEOUT)
        self._rows, self._events = (
            journal.Follower(path) for path in (self.run.folder.metrics, self.run.folder.events)
        )
        self._best_step, self._exclusions, self._last_suspects = 0, [], set()
        self.survived, self.needed_a_person, self.innocent = Counter(), [], []
        self.together = self.in_recovery = 0

    @property
    def count(self):
        return self.survived.total() + len(self.needed_a_person)

    def start(self):
        self.run.start()
        assert self._trains_on(), self.run.output

    def episode(self, most):
        """One fault, two at once, or one and then others while the run recovers from it."""
        (form,) = self._chance.choices(("alone", "together", "in recovery"), (4, 3, 3))
        count = {"alone": 1, "together": 2, "in recovery": self._chance.choice((2, 3))}[form]
        names = self._faults.choose(min(count, most))
        delays = [0, *(self._chance.uniform(0.1, 2) if form == "in recovery" else 0 for _ in names[1:])]
        began, strikes = time.monotonic(), self._strike(names, delays)
        survived = self._trains_on()
        if len(strikes) > 1:
            self.together += len(strikes) if form == "together" else 0
            self.in_recovery += len(strikes) - 1 if form == "in recovery" else 0
        text = "; ".join(strike.text for strike in strikes.values())
        suspects = {node for strike in strikes.values() for node in strike.nodes}
        while self._exclusions:
            event = self._exclusions.pop()
            # Training goes on without a spare, so its episode may be over before it is excluded.
            is_late = event["node"] in self._last_suspects and "the spare" in event["cause"]
            if event["node"] not in suspects and not is_late:
                self.innocent.append(f"{event['node']} ({event['cause']}), after: {text}")
                print(f"INNOCENT: {self.innocent[-1]}")
        self._last_suspects = suspects
        if survived:
            self.survived.update(strikes.keys())
        else:
            self.needed_a_person += [strike.text for strike in strikes.values()]
        verdict = f"{time.monotonic() - began:.0f} s" if survived else "NEEDED A PERSON"
        print(f"{time.strftime('%T')} {self.count:4} step {self._best_step}, {form}: {text}: {verdict}", flush=True)
        if not survived:
            self.run.close()
            shutil.copy(self.run.home / "output", self.run.home / f"output-until-fault-{self.count}")
            self.start()

    def _strike(self, names, delays):
        """Returns the strikes that found a target, by kind, once all are mended."""
        strikes, mends = {}, []
        for name, delay in zip(names, delays, strict=True):
            time.sleep(delay)
            fault = self._faults.start(name)
            if strike := next(fault, None):
                strikes[name] = strike
                mends.append((time.monotonic() + strike.seconds, fault))
        for when, fault in sorted(mends, key=lambda mend: mend[0]):
            time.sleep(max(0, when - time.monotonic()))
            next(fault, None)
        return strikes

    def _trains_on(self):
        """Whether new steps are taken from now on, and one of them is saved to the shared tier."""
        since, new_steps, saved = time.time(), [], 0
        while time.time() < since + PATIENCE and self.run.process.poll() is None:
            for row in self._rows.rows():
                if row["step"] > self._best_step and row["time"] > since:
                    new_steps.append(row["step"])
                self._best_step = max(self._best_step, row["step"])
            for event in self._events.rows():
                if event["kind"] == "checkpoint":
                    saved = event["step"]
                elif event["kind"] == "node_excluded":
                    self._exclusions.append(event)
            if len(new_steps) >= NEW_STEPS and saved >= new_steps[0]:
                return True
            time.sleep(0.1)
        return False


def same_bits(run, home):
    """Stops the run, and takes an undisturbed one to the same step."""
    keepstep("stop", run.path)
    last_step = max(run.end().checkpoints())
    undisturbed = Run(home / "undisturbed", *COMMON, "launcher.procs_per_node=3")
    try:
        undisturbed.gate(last_step - 1)  # a stop ends the step that the gate holds
        undisturbed.start().wait((undisturbed.home / f"gate-holds-after-{last_step - 1}").exists, math.inf)
        keepstep("stop", undisturbed.path)
        curve, expected = run.curve(), undisturbed.end().curve()
        gaps = [range(gap["first_step"], gap["last_step"] + 1) for gap in run.events("warning") if "last_step" in gap]
        lost = {step for gap in gaps for step in gap} - curve.keys()
        print(f"Rows of metrics that were lost with a whole job, and reported: {len(lost)}.")
        differing = [step for step in expected.keys() - lost if curve.get(step) != expected[step]]
        assert not differing, f"The metrics differ at steps {sorted(differing)}"
        torch.testing.assert_close(run.tensors(), undisturbed.tensors(), rtol=0, atol=0)
    except AssertionError as error:
        print(str(error)[:2000])
        return False
    finally:
        undisturbed.close()
    return True


def main():
    parser = argparse.ArgumentParser("make soak")
    parser.add_argument("--faults", type=int, help="default: 500, or no limit with --minutes")
    parser.add_argument("--minutes", type=float, default=math.inf)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    faults = args.faults or (500 if args.minutes == math.inf else math.inf)
    home = Path(tempfile.mkdtemp(prefix="keepstep-soak-"))
    os.environ |= {"XDG_CACHE_HOME": str(home / "cache"), "XDG_STATE_HOME": str(home / "state")}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that the mount and the run are cleared
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"Seed {args.seed}. The runs are kept in {home}.", flush=True)
    mount, began = Mount(home / "storage"), time.monotonic()
    soak = Soak(home, mount, args.seed)
    try:
        soak.start()
        while soak.count < faults and time.monotonic() - began < 60 * args.minutes:
            soak.episode(faults - soak.count)
        minutes, matches = (time.monotonic() - began) / 60, same_bits(soak.run, home)
        steps = max(soak.run.curve())
    finally:
        mount.set()
        soak.run.close()
        mount.close()
    for name, count in soak.survived.most_common():
        print(f"{count:6}  {name}")
    print(f"Survived: {soak.survived.total()} of {soak.count}, in {minutes:.0f} min and {steps:,} steps.")
    print(f"Of all faults, {soak.together} came two at once, and {soak.in_recovery} within 2 s of another.")
    print(f"Needed a person: {len(soak.needed_a_person)}.", *soak.needed_a_person, sep="\n  ")
    print(f"Innocent nodes excluded: {len(soak.innocent)}.", *soak.innocent, sep="\n  ")
    print(f"The bits match: {'yes' if matches else 'NO'}.")
    return int(bool(soak.needed_a_person or soak.innocent or not matches))


sys.exit(main())
