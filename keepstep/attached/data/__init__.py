"""`session.batches`: iterates over a user's data loader so that a pass over it can resume at any batch.

The loader itself is iterated, so it gives what it would give without keepstep. `batches` counts the passes, and hands
each to the reader that suits the loader: `indexed` for a DataLoader with a sampler, `sequence` for a list, and `stream`
for all else. `workers` saves the generators of a DataLoader's workers, and `dealing` divides the rest of an epoch among
other ranks. `migration` reads the position that release 0.1.0 has saved.
"""
