"""A SLURM job array. Each submission leaves a file `ID.id` in its folder, which holds its cluster if that was named."""

from dataclasses import dataclass

from keepstep.launch.config import LaunchConfig
from keepstep.launch.schedulers.slurm import client, controller, sbatch
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder


@dataclass(frozen=True)
class JobArray:
    home: RunFolder
    config: LaunchConfig
    name: str
    tasks: int
    command: str

    def script(self) -> str:
        return self._prepare(self.config.without_secrets()).scripts[0][0]

    def submit(self) -> str:
        receipt = sbatch.send(self._prepare(self.config))
        for warning in receipt.warnings:
            client.warn(warning)
        files.replace(self.home.path / f"{receipt.id}.id", receipt.cluster or "")
        sbatch.keep_script(self.home, receipt)
        return receipt.id

    def live_id(self) -> str | None:
        """Calls squeue once for each cluster. If a controller does not answer, its arrays count as live."""
        clusters = self._clusters()
        for cluster in set(clusters.values()):
            flags = "--noheader", "--all", "--me", "--format=%F", *client.cluster_flag(cluster)
            queue = controller.call("squeue", *flags)
            for array_id in sorted(clusters, key=int, reverse=True):
                if clusters[array_id] == cluster and (queue is None or array_id in queue.split()):
                    return array_id
        return None

    def cancel(self, array_id: str) -> None:
        controller.call("scancel", *client.cluster_flag(self._clusters()[array_id]), array_id)

    def _prepare(self, config: LaunchConfig) -> sbatch.Submission:
        return sbatch.prepare_array(self.home, config, self.name, self.tasks, self.command)

    def _clusters(self) -> dict[str, str]:
        """The cluster of each submitted array, by its id."""
        paths = [self.home.path / name for name in storage.names(self.home.path) if name.endswith(".id")]
        return {path.stem: storage.retry_briefly(path.read_text) for path in paths}
