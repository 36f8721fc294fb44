"""A Lightning script with no line of keepstep. An epoch has 8 batches, and it writes all that it has seen to OUT."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

out, *flags = sys.argv[1:]
if "--old-name" in flags:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

RANKS = int(os.environ.get("WORLD_SIZE", 1))


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses, self.history, self.lr = network(), [], [], 1e-2

    @property
    def backbone(self):
        return self.net[0]

    def configure_model(self):
        if "--fsdp" in flags:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
            assert self.net[0].weight.to_local().shape == (16 // RANKS, 8)

    def loss(self, batch):
        return (self.net(batch) - batch[:, :1]).pow(2).mean()

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch):
        self.losses.append((loss := self.loss(batch)).item())
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch) + torch.rand(()) / 100, sync_dist=True)

    def on_train_epoch_end(self):
        time.sleep(8 if "--pause" in flags and self.current_epoch == 1 else 0)
        self.history.append([self.losses, self.trainer.callback_metrics["train_loss_epoch"].item()])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.lr)
        if "--finetune" in flags:  # a scheduler would not know the group that is added
            return optimizer
        steps = 40 if "--stream" in flags else self.trainer.estimated_stepping_batches  # this opens the loader early
        by_step = {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), "interval": "step"}
        return [optimizer], [by_step, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class TwoOptimizers(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.critic = False, network()

    def training_step(self, batch):
        for optimizer, net in zip(self.optimizers(), (self.net, self.critic), strict=True):
            optimizer.zero_grad()
            loss = (net(batch + torch.randn_like(batch)) - batch[:, :1]).pow(2).mean()
            self.manual_backward(loss + sum(weight.sum() for weight in self.parameters()) * 0)
            optimizer.step()
        self.log("train_loss", loss, on_epoch=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net.parameters()), torch.optim.SGD(self.critic.parameters(), 0.01, 0.9)]


class Average(pl.Callback):
    """It has no state_dict."""

    def on_train_start(self, trainer, module):
        self.bias = torch.zeros(())

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        self.bias.data.lerp_(batch.mean() + number, 0.1)


class ByHand(pl.Callback):
    """It attaches as a script's own loop would."""

    def on_train_start(self, trainer, module):
        import keepstep

        self.session = keepstep.attach(model=module, optimizer=trainer.optimizers[0], loop=trainer.fit_loop)

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        self.session.end_step(loss=outputs["loss"], batch=number)

    def on_train_end(self, trainer, module):
        self.session.finish()


class Curious(pl.Callback):
    """It looks at a batch, and trains a weight only from the second epoch on."""

    def on_train_start(self, trainer, module):
        next(iter(trainer.train_dataloader))
        module.net[2].bias.requires_grad_(False)

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.net[2].bias.requires_grad_(True)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(32) + int(os.environ.get("RANK", 0)))


def samples(count):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(count))


pl.seed_everything(0, verbose=False)
workers = {"num_workers": 1, "persistent_workers": True} if "--workers" in flags else {}
data = {"dataset": Stream()} if "--stream" in flags else {"dataset": samples(64), "shuffle": True}
settings = {"max_epochs": 5 if "--longer" in flags else 3, "accumulate_grad_batches": 2, "val_check_interval": 4}
best, average = pl.callbacks.ModelCheckpoint(monitor="val_loss"), Average()
callbacks = [best, average]
if "--early" in flags:  # it stops in the middle of the third epoch
    callbacks.append(pl.callbacks.EarlyStopping("val_loss", min_delta=10, patience=4))
if "--by-hand" in flags:
    callbacks.append(ByHand())
if "--finetune" in flags:
    callbacks += [Curious(), pl.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1)]
if "--manual" in flags:
    settings["accumulate_grad_batches"] = 1
if "--fsdp" in flags:
    settings["strategy"] = pl.strategies.ModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1)
if "--workers" in flags:
    settings |= {"num_sanity_val_steps": 0, "limit_train_batches": 6}
if "--reload" in flags:
    settings["reload_dataloaders_every_n_epochs"] = 1
if "--slurm" in flags:
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    settings |= {"strategy": "ddp_spawn", "plugins": [SLURMEnvironment()]}
trainer = pl.Trainer(
    accelerator="cpu",
    devices=1 if "--alone" in flags else RANKS,
    callbacks=callbacks,
    default_root_dir=out,
    enable_progress_bar=False,
    **settings,
)
model = TwoOptimizers() if "--manual" in flags else Regression()
checkpoint = flags[flags.index("--from") + 1] if "--from" in flags else None
loaders = DataLoader(batch_size=4, **data, **workers), DataLoader(samples(8), batch_size=4, **workers)
if "--tune" in flags:
    pl.tuner.Tuner(trainer).lr_find(model, loaders[0], num_training=3, update_attr=False)
trainer.fit(model, *loaders, ckpt_path=checkpoint)
weights = {name: t.full_tensor() if "--fsdp" in flags else t for name, t in model.state_dict().items()}
if trainer.is_global_zero:
    result = {"steps": trainer.global_step, "history": model.history, "average": average.bias.item()}
    result |= {"best": best.best_model_score.item(), "has_best": Path(best.best_model_path).exists()}
    Path(out, "result.json").write_text(json.dumps(result))
    torch.save(weights, Path(out, "weights.pt"))
os._exit(0)  # gloo's threads may abort an interpreter that is shutting down, which torchrun takes for a failure
