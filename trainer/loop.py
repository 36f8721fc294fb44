"""The training loop. `keepstep.Session` takes care of snapshots, progress reports and stopping."""

from keepstep.session import Session
from keepstep.trainer.anomaly import AnomalyDetector
from keepstep.trainer.config import Config, length
from keepstep.trainer.config.dims import ParallelDims
from keepstep.trainer.corruption import CorruptionDetector
from keepstep.trainer.data import held_out, order
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.evaluation import BestStep, Evaluator
from keepstep.trainer.expert_metrics import ExpertMetrics
from keepstep.trainer.kernels import Kernels
from keepstep.trainer.mix_metrics import MixMetrics
from keepstep.trainer.monitor import Monitor
from keepstep.trainer.optim.schedule import rate_at
from keepstep.trainer.parallel.engine import Engine
from keepstep.trainer.parallel.models import seed_rounding


def train(config: Config, engine: Engine, session: Session, data: Batches, kernels: Kernels) -> None:
    """Steps until the run is complete or is told to stop. The loss itself is computed in trainer/model/loss.py."""
    world, worker, stopwatch = session.world, session.worker, session.stopwatch
    position = order.from_plain(session.step, session.progress.samples, session.progress.loop)
    end = length.end(config, position.point)
    batches = data.after(position, worker.start.skipped)
    dims = ParallelDims.of(config, world.size)
    detector = AnomalyDetector(config.recovery.spike, dims, config.resolved.procs_per_node, engine, worker)
    corruption = CorruptionDetector(config, engine, data, session, end.step)
    evaluator, best = Evaluator(config, engine, data, worker), BestStep(config, session)
    monitor = Monitor(config.monitor, config.flops_per_token, config.data.seq_len, worker)
    mix = MixMetrics(held_out.names_by_fingerprint(config), bool(config.data.stages), dims.tp, engine, worker)
    experts = ExpertMetrics(config.resolved.survey, dims.tp, engine.routers, world)

    target_met = None
    # An attempt may have died after saving a step that met the target loss, but before reporting that.
    if config.eval.target_loss and evaluator.is_due(session.step, end.step):
        target_met = evaluator.target_met(evaluator.losses())
    stopwatch.lap()

    while session.step < end.step and target_met is None and not session.stopping:
        step = session.step + 1
        monitor.begin(step)
        with stopwatch("data"):
            batch = next(batches)
        assert batch.draw
        position = batch.draw.after
        detector.retry_if_suspect(step, batch, data)

        with corruption.checking(step, batch), mix.measuring(batch):
            seed_rounding(config.precision, step)
            own_loss = engine.backward(batch)

        lr = rate_at(config.optim, config.resolved, config.batch_tokens, position.point, end)
        session.wait_for_snapshot()
        # All ranks have the same norm, so the sum takes only rank 0's.
        norm = engine.update(lr) * float(world.rank == 0)

        loss_sum, grad_norm, *sums = session.all_reduce(own_loss, norm, mix.own_losses, experts.own())
        source_sums, expert_sums = sums[: len(mix.own_losses)], sums[len(mix.own_losses) :]
        loss, times = loss_sum / batch.tokens, stopwatch.lap()
        detector.check(step, batch, own_loss, loss, grad_norm, times)
        kernels.keep()
        metrics = {"loss": loss, "grad_norm": grad_norm, "lr": lr, **mix.report(batch, source_sums)}
        metrics |= experts.report(batch, expert_sums)
        metrics |= monitor.measure(step, batch, times, last=session.stopping or step == end.step)

        if evaluator.is_due(step, end.step):
            session.begin_evaluation()
            metrics |= evaluator.evaluate(step)
            metrics["evaluation_s"] = sum(stopwatch.lap().values())
            target_met = evaluator.target_met(metrics)
            best.consider(step, metrics)

        session.remember(position.plain() | best.plain() | corruption.plain() | engine.routers.plain())
        session.end_step(samples=position.samples, last=step == end.step or target_met is not None, **metrics)

    session.finish(final=session.step >= end.step or target_met is not None, target_met=target_met)
