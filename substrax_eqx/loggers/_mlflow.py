"""MLflow."""

import re
import time
import unicodedata
import urllib.parse
from collections.abc import Mapping
from typing import Any

from .._core.errors import import_extra
from ._media import Image, Media, as_pillow
from ._protocol import Outcome, RunInfo

_TAG = "substrax_run_id"
_STATUSES: dict[Outcome, str] = {
    "finished": "FINISHED",
    "interrupted": "KILLED",
    "failed": "FAILED",
}

# MLflow's limits.
_METRICS_PER_CALL = 1000
_PARAMS_PER_CALL = 100
_PARAM_CHARACTERS = 6000


class MLflow:
    """Logs to one MLflow run, which a resume continues. It needs the extra `mlflow`.

    The settings become the run's parameters, and the report its artifact `report.txt`. Images and
    text are the artifacts `media/<name>/<step>.png` and `.txt`.

    Args:
        experiment: The MLflow experiment, which is created if need be.
        tracking_uri: By default, MLflow's own.
        run_name: By default, the name of the `run_dir`.
        tags: For the run.

    Attributes:
        run_id: MLflow's id of the run, once training has started.
    """

    run_id: str | None = None

    def __init__(
        self,
        experiment: str = "Default",
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        self._experiment = experiment
        self._uri = tracking_uri
        self._name = run_name
        self._tags = dict(tags or {})

    def start(self, info: RunInfo) -> None:
        client = self._mlflow.MlflowClient(self._uri)
        self._client = client
        self._outcome: Outcome = "finished"
        self._keys: dict[str, str] = {}
        self._waiting: list[Any] = []
        run = self._run_of(info)
        self.run_id = run.info.run_id
        client.update_run(self.run_id, status="RUNNING")
        client.log_text(self.run_id, info.report + "\n", "report.txt")
        self._log_settings(info, run.data.params)
        # MLflow cannot take a step back, so those that it has are not sent again.
        self._last_steps = {
            key: max(metric.step for metric in client.get_metric_history(self.run_id, key))
            for key in run.data.metrics
        }

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        for name, value in metrics.items():
            key = self._key(name)
            if step > self._last_steps.get(key, -1):
                self._waiting.append(self._mlflow.entities.Metric(key, value, now, step))

    def log_media(self, step: int, media: Mapping[str, Media]) -> None:
        for name, item in media.items():
            path = f"media/{self._key(name)}/{step:08}"  # A step that is repeated replaces it.
            if isinstance(item, Image):
                self._client.log_image(self.run_id, as_pillow(item, "mlflow"), f"{path}.png")
            else:
                self._client.log_text(self.run_id, item.string, f"{path}.txt")

    def flush(self) -> None:
        while self._waiting:
            self._client.log_batch(self.run_id, self._waiting[:_METRICS_PER_CALL], synchronous=True)
            del self._waiting[:_METRICS_PER_CALL]

    def mark(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._client.set_terminated(self.run_id, _STATUSES[self._outcome])

    def _run_of(self, info: RunInfo) -> Any:
        """The MLflow run that is tagged with this run's id, or else a new one."""
        client = self._client
        if found := client.get_experiment_by_name(self._experiment):
            experiment = found.experiment_id
        else:
            experiment = client.create_experiment(self._experiment)
        if runs := client.search_runs([experiment], f"tags.{_TAG} = '{info.run_id}'"):
            return runs[0]
        name = self._name
        if not name and info.run_dir is not None:
            name = info.run_dir.name
        return client.create_run(experiment, tags=self._tags | {_TAG: info.run_id}, run_name=name)

    def _log_settings(self, info: RunInfo, known: Mapping[str, str]) -> None:
        params = []
        for name, value in info.settings.items():
            text = str(value)[:_PARAM_CHARACTERS]
            key = name
            if known.get(name, text) != text:
                # A parameter cannot change, so a new value gets a name of its own.
                key = f"{name} after step {info.step}"
            if key not in known:
                params.append(self._mlflow.entities.Param(key, text))
        for i in range(0, len(params), _PARAMS_PER_CALL):
            self._client.log_batch(self.run_id, params=params[i : i + _PARAMS_PER_CALL])

    def _key(self, name: str) -> str:
        """The name with `_` for what MLflow refuses, and still unlike every other."""
        if name not in self._keys:
            parts = unicodedata.normalize("NFC", name).split("/")
            parts = [re.sub(r"[^\w.\- ]|^\.*$", "_", part) for part in parts]
            key = "/".join(parts)
            if urllib.parse.urlparse(self._client.tracking_uri).scheme in ("", "file"):
                # A file store makes a path of each name, and `loss` cannot be a folder too.
                key = ".".join(parts)
            while key in self._keys.values():
                key += "_"
            self._keys[name] = key
        return self._keys[name]
