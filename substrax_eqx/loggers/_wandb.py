"""Weights & Biases."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._errors import import_extra
from ._protocol import RunInfo


class WandB:
    """Logs to one W&B run, which a resume continues. It needs the extra `wandb`.

    The settings become the run's config, and the report its file `report.txt`.

    Args:
        project: The W&B project.
        **options: For `wandb.init`, such as `name`, `tags`, `config` or `mode="offline"`.

    Attributes:
        run: The W&B run, while training goes on.
    """

    run: Any = None

    def __init__(self, project: str | None = None, **options: Any) -> None:
        self._client = import_extra("wandb", "wandb")
        self._options = {"project": project, **options}

    def start(self, info: RunInfo) -> None:
        # "create_new" leaves alone any run that the program itself has open.
        options = {"id": info.run_id, "resume": "allow", "reinit": "create_new"}
        if info.run_dir is not None:
            options |= {"name": info.run_dir.name, "dir": str(info.run_dir)}
        self.run = self._client.init(**options | self._options)
        self._last = 0
        if self.run.disabled:
            return
        for config in (dict(info.settings), self._options.get("config") or {}):
            self.run.config.update(config, allow_val_change=True)
        files = Path(self.run.dir)
        (files / "report.txt").write_text(info.report + "\n", "utf-8")
        self.run.save(str(files / "report.txt"), base_path=str(files), policy="now", glob=False)

        # W&B cannot take a step back. A server knows the last one; offline, this file does.
        self._journal = files.parents[1] / f"steps-{self.run.id}.txt"
        if not self.run.offline:
            self._last = self.run.step - 1
        elif self._journal.exists():
            self._last = max(map(int, self._journal.read_text().split()), default=0)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step > self._last:
            if self.run.offline and not self.run.disabled:
                with self._journal.open("a") as journal:
                    journal.write(f"\n{step}")
            self.run.log(dict(metrics), step=step, commit=True)

    def close(self) -> None:
        run, self.run = self.run, None
        run.finish()
