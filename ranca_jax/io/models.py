"""A model directory: `model.json` (format version, config, provenance) and `weights.npz`."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import get_args

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ranca_jax.config import ModelConfig, Precision, validate_settings
from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.atomic import (
    atomic_write,
    create_directory,
    describe_changes,
    read_versioned_json,
    write_json,
)
from ranca_jax.io.model_conventions import CONVENTIONS
from ranca_jax.migrations.models import migrate_model_config, migrate_model_weights
from ranca_jax.model import Model, get_network_names, initialize_network

FORMAT_VERSION = 2
SHIPPED_MODEL_DIRECTORY = Path(__file__).parent.parent / "shipped"
_FLOAT16_MAX = float(np.finfo(np.float16).max)

ModelLike = Model | str | Path | None


def _downcast_losslessly(array: np.ndarray) -> np.ndarray:
    """Return `array` as float16 if that changes no value, and else unchanged."""
    downcast = np.clip(array, -_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)
    return downcast if np.array_equal(downcast, array) else array


def save_model(model: Model, folder: str | Path) -> None:
    """Write a model, so that `load_model` and `--model` can read it.

    Args:
        model: the model to write.
        folder: the directory that gets model.json and weights.npz. It is created if necessary.
    """
    directory = Path(folder)
    create_directory(directory)
    with atomic_write(directory / "weights.npz") as temporary_path:
        weights = flatten_dict(jax.device_get(dict(model.networks)), sep="/")
        arrays = {name: _downcast_losslessly(array) for name, array in weights.items()}
        np.savez(temporary_path, allow_pickle=False, **arrays)
    description = {
        "format_version": FORMAT_VERSION,
        "conventions": CONVENTIONS,
        "config": model.config.model_dump(mode="json"),
        "provenance": model.provenance,
    }
    write_json(directory / "model.json", description)


def _check_weights(model: Model, directory: Path) -> None:
    """Raise unless each network's weights are finite and have the shapes that the config gives."""
    for name in get_network_names(model.config):
        expected = jax.eval_shape(
            partial(initialize_network, model.config, name), jax.random.key(0)
        )
        weights = model.networks.get(name, {})
        trained = {key: collection for key, collection in weights.items() if key != "ranges"}
        if jax.tree.map(np.shape, trained) != jax.tree.map(np.shape, expected):
            raise RancaError(
                f"model {directory}: the weights of {name} do not have the shapes that the config "
                "gives; use the model.json and weights.npz of one training run"
            )
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)):
            raise RancaError(
                f"model {directory}: the weights of {name} contain NaN or infinity; "
                "copy or train the model again"
            )


def _read_model(directory: Path) -> Model:
    description_path = directory / "model.json"
    weights_path = directory / "weights.npz"
    description = read_versioned_json(description_path, FORMAT_VERSION)
    with wrap_read_errors(description_path):
        if changes := describe_changes(description.get("conventions", CONVENTIONS), CONVENTIONS):
            raise RancaError(
                f"model {directory} was trained in other units: {', '.join(changes)}; "
                "use the release that trained it, or train it again"
            )
        config = validate_settings(ModelConfig, migrate_model_config(description), description_path)
    with wrap_read_errors(weights_path), weights_path.open("rb") as file:
        stored = np.load(file, allow_pickle=False)
        arrays = {name: array.astype(np.float32) for name, array in stored.items()}
        networks = migrate_model_weights(description, unflatten_dict(arrays, sep="/"))
    return Model(config, networks, description.get("provenance", {}))


@cache
def _load_shipped_model() -> Model:
    return _read_model(SHIPPED_MODEL_DIRECTORY)


def load_model(folder: str | Path | None = None, *, precision: Precision | None = None) -> Model:
    """Read a model of this release or an earlier one.

    Args:
        folder: a directory that `save_model`, `train` or `finetune` wrote; None for the shipped
            model.
        precision: "float32", "bfloat16" or "int8"; None for the fastest on the current device.

    Returns:
        The model, with its config, weights and provenance.
    """
    if precision not in (None, *get_args(Precision)):
        raise RancaError(
            f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}"
        )
    if precision:
        return replace(load_model(folder), precision=precision)
    if not isinstance(folder, str | Path | None):
        raise RancaError(f"model must be a directory's path, not a {type(folder).__name__}")
    if folder is None:
        return _load_shipped_model()
    directory = Path(folder).expanduser()
    if not (directory / "model.json").is_file():
        raise RancaError(f"{directory} is not a model directory: it has no model.json")
    model = _read_model(directory)
    _check_weights(model, directory)
    return model


def resolve_model(model: ModelLike) -> Model:
    """Return a `Model` unchanged, and pass anything else to `load_model`."""
    return model if isinstance(model, Model) else load_model(model)
