"""Gives a new engine its state: the run's own checkpoint, another run's, or fresh weights."""

from trainer.checkpoint import copies, load, manifest
from trainer.checkpoint.reader import Reader
from trainer.config import ORDER_KEYS, Config, result_settings
from trainer.folder import RunFolder
from trainer.link import Link
from trainer.model.init import initialize
from trainer.parallel.engine import WEIGHTS, Engine
from trainer.progress import Progress


def restore(config: Config, run: RunFolder, engine: Engine, link: Link, resuming: bool) -> Progress:
    pieces = engine.state()
    weights = [piece for piece in pieces if piece.name.startswith(WEIGHTS)]
    readers, progress = [], Progress()
    if resuming:
        source = link.ask("source", rows=load.rows_of(pieces))
        listing, secret = manifest.from_plain(source["manifest"]), run.secret()
        for file in listing.files:
            readers.append(Reader(file, [copies.find(place, secret) for place in source["places"][file.name]]))
        load.fill(pieces, readers)
        progress = Progress(listing.step, listing.samples, listing.updates)
    elif config.run.init_from:
        parent, settings, moments = (manifest.read(run.init), result_settings(config), config.run.init_optimizer)
        load.fill(pieces if moments else weights, Reader.of_folder(run.init, parent))
        same_order = all(parent.settings[key] == settings[key] for key in ORDER_KEYS)
        progress = Progress(0, parent.samples if same_order else 0, parent.updates if moments else 0)
    else:
        for piece in weights:
            initialize(piece, config.run.seed, config.model.n_layers)
    tiers = sorted({tier for reader in readers for tier in reader.tiers})
    link.send("loaded", tiers=tiers, problems=[problem for reader in readers for problem in reader.problems])
    engine.restored(progress.updates)
    return progress
