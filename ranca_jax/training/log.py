"""A run's metrics.jsonl, and the learning curves plotted from it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ranca_jax.io.atomic import atomic_write

_PLOTTED_SCORES = ("dice", "f1", "touching_recall")


def _get_entry_key(entry: dict[str, Any]) -> tuple:
    return entry["phase"], entry.get("step")


class MetricsLog:
    """The training losses and validation scores of the run in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path = directory / "metrics.jsonl"
        lines = self._path.read_text("utf-8").splitlines() if self._path.exists() else []
        # Keyed by phase and step, so that a step that a resumed run repeats replaces its old entry.
        self._entries = {_get_entry_key(entry): entry for entry in map(json.loads, lines)}

    def add_entry(self, **entry: Any) -> None:
        """Add or replace an entry, and rewrite the file."""
        self._entries[_get_entry_key(entry)] = entry
        with atomic_write(self._path) as temporary_path:
            lines = (json.dumps(entry) + "\n" for entry in self._entries.values())
            temporary_path.write_text("".join(lines), encoding="utf-8")

    @property
    def validation_scores(self) -> dict[str, dict[str, float]]:
        """The validation scores, by phase name."""
        return {
            entry["phase"]: entry["validation"]
            for entry in self._entries.values()
            if "validation" in entry
        }

    def plot_curves(self) -> None:
        """Write curves.png, with the loss by step and the validation scores by phase."""
        figure = Figure(figsize=(11, 4), layout="constrained")
        loss_axes, score_axes = figure.subplots(1, 2)
        loss_entries = [entry for entry in self._entries.values() if "loss" in entry]
        for phase in dict.fromkeys(entry["phase"] for entry in loss_entries):
            entries = [entry for entry in loss_entries if entry["phase"] == phase]
            mean_losses = [np.mean(entry["loss"]) for entry in entries]
            loss_axes.plot([entry["step"] for entry in entries], mean_losses, label=phase)
        for name in _PLOTTED_SCORES:
            values = [scores[name] for scores in self.validation_scores.values()]
            score_axes.plot(list(self.validation_scores), values, "o-", label=name)
        loss_axes.set(xlabel="step", ylabel="training loss", yscale="log")
        score_axes.set(xlabel="after phase", ylabel="validation score")
        figure.legend(loc="outside right upper")
        with atomic_write(self.directory / "curves.png") as temporary_path:
            figure.savefig(temporary_path, dpi=110)
