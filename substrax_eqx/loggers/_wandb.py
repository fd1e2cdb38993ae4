"""Weights & Biases."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._core.errors import import_extra
from .._core.files import write_atomically
from ._media import Image, Media, as_pillow
from ._protocol import Outcome, RunInfo

# W&B reads the state of a run from its exit code. It gives 255 to Ctrl-C, and shows it as killed.
_EXIT_CODES: dict[Outcome, int] = {"finished": 0, "failed": 1, "interrupted": 255}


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
        self._last_step = -1
        self._media: Mapping[str, Media] = {}
        self._outcome: Outcome = "finished"
        if self.run.disabled:
            return
        for config in (dict(info.settings), self._options.get("config") or {}):
            self.run.config.update(config, allow_val_change=True)
        files = Path(self.run.dir)
        report = files / "report.txt"
        write_atomically({report: info.report + "\n"})
        self.run.save(str(report), base_path=str(files), policy="now", glob=False)

        # W&B cannot take a step back. A server knows the last one; offline, this file does.
        self._journal = files.parents[1] / f"steps-{self.run.id}.txt"
        if not self.run.offline:
            self._last_step = self.run.step - 1
        elif self._journal.exists():
            self._last_step = max(map(int, self._journal.read_text().split()), default=-1)

    def log_media(self, step: int, media: Mapping[str, Media]) -> None:
        self._media = media  # W&B takes all of a step at once.

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        media = self._media
        self._media = {}
        if step <= self._last_step:
            return
        if self.run.offline and not self.run.disabled:
            with self._journal.open("a") as journal:
                journal.write(f"\n{step}")
        row: dict[str, object] = dict(metrics)
        try:
            row |= {name: self._converted(item) for name, item in media.items()}
        finally:  # A picture that fails does not cost the step its numbers.
            self.run.log(row, step=step, commit=True)

    def mark(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def close(self) -> None:
        run = self.run
        self.run = None
        run.finish(exit_code=_EXIT_CODES[self._outcome])

    def _converted(self, item: Media) -> object:
        if isinstance(item, Image):
            return self._client.Image(as_pillow(item, "wandb"))
        # W&B has no panel for plain text.
        page = f'<meta charset="utf-8"><pre>{html.escape(item.string)}</pre>'
        return self._client.Html(page, inject=False, data_is_not_path=True)
