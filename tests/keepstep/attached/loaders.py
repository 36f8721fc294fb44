"""Loaders of every kind that `session.batches` resumes. Each has 11 samples, whose whole part is their index."""

import os
import random

import datasets
import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from lightning.fabric.wrappers import _FabricDataLoader
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES = 11


def seed(value):
    for each in (random.seed, np.random.seed, torch.manual_seed):
        each(value)


def draw():
    return (random.random() + np.random.rand() + torch.rand(()).item()) / 4


class Augmented(Dataset):
    def __init__(self):
        self.loaded, self.offset = 0, 0
        self.rng = np.random.default_rng(3)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loaded += 1
        return index + draw() + self.offset + self.rng.random() / 10


def set_offset(worker):
    get_worker_info().dataset.offset = worker / 100


class Collator:
    """Makes its generator at its first batch in each process, as transformers' does."""

    pid = None

    def __call__(self, samples):
        if self.pid != os.getpid():
            self.pid, self.generator = os.getpid(), torch.Generator().manual_seed(7)
        return torch.tensor(samples) + torch.rand((), generator=self.generator) / 100


class EagerSampler:
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(torch.randperm(SAMPLES).tolist())


class Stream(IterableDataset):
    def __iter__(self):
        return (index + draw() for index in random.sample(range(SAMPLES), SAMPLES))


class OwnIterator:
    """Like DeepSpeed's loader."""

    def __iter__(self):
        self.batches = iter(DataLoader(range(SAMPLES), 2, shuffle=True))
        return self

    def __next__(self):
        return next(self.batches)


class Stateful:
    position = laps = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield torch.tensor([10 * self.laps + self.position + draw()])
        self.position, self.laps = 0, self.laps + 1

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


def rows():
    return datasets.Dataset.from_dict({"x": range(SAMPLES)}).to_iterable_dataset()


def shuffled(kind=DataLoader, **options):
    return kind(Augmented(), 2, shuffle=True, collate_fn=Collator(), **options)


def accelerated(loader, **options):
    return prepare_data_loader(loader, num_processes=1, process_index=0, **options)


def own():
    return torch.Generator().manual_seed(1)


INDEXED = {
    "shuffled": shuffled,
    "workers": lambda: shuffled(num_workers=2, worker_init_fn=set_offset),
    "persistent": lambda: shuffled(num_workers=2, persistent_workers=True),
    "own generator": lambda: shuffled(generator=own()),
    "eager sampler": lambda: DataLoader(Augmented(), 2, sampler=EagerSampler(), num_workers=1, persistent_workers=True),
    "distributed": lambda: DataLoader(data := Augmented(), None, sampler=DistributedSampler(data, 2, 1)),
    "accelerate": lambda: accelerated(shuffled()),
    "accelerate, workers": lambda: accelerated(shuffled(num_workers=2, generator=own())),
    "accelerate, stateful": lambda: accelerated(shuffled(), use_stateful_dataloader=True),
    "accelerate, far ahead": lambda: accelerated(shuffled(num_workers=1, prefetch_factor=9), use_seedable_sampler=True),
    "fabric": lambda: _FabricDataLoader(DataLoader(data := Augmented(), 2, sampler=DistributedSampler(data, 1, 0))),
    "torchdata": lambda: shuffled(StatefulDataLoader, generator=own()),
    "torchdata, workers": lambda: shuffled(StatefulDataLoader, num_workers=2),
}
STREAMS = {
    "stream": lambda: DataLoader(Stream(), 2, collate_fn=Collator()),
    "own iterator": OwnIterator,
    "stream, worker": lambda: DataLoader(Stream(), 2, num_workers=1),
    "stream, persistent": lambda: DataLoader(Stream(), 2, num_workers=1, persistent_workers=True),
    "stream, shuffled": lambda: rows().shuffle(seed=0, buffer_size=4).batch(2),
    "stream, torchdata": lambda: StatefulDataLoader(Stream(), 2, num_workers=1),
}
STATEFUL = {
    "stateful": Stateful,
    "stateful, accelerate": lambda: accelerated(DataLoader(rows(), 2), use_stateful_dataloader=True),
}
LOADERS = INDEXED | STREAMS | STATEFUL
