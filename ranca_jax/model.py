"""A trained RANCA model: its config and the weights of its networks."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ranca_jax.config import BackboneConfig, ModelConfig, Precision
from ranca_jax.networks.backbone import Weights, initialize_weights
from ranca_jax.networks.precision import convert_weights, get_fastest_precision

METHOD_VERSION = 8  # increment with any change that may give different labels for the same model
STREAMS = ("a", "b")
SIZE_NETWORK = "sizer"  # the name of the network that estimates the nucleus diameter
ISOLATED = "isolated"  # the name of the specialist for isolated nuclei


def get_stage_names(stage: int) -> tuple[str, ...]:
    """Return the network name of each stream of a cascade stage. Stages are numbered from 1."""
    return tuple(f"stage{stage}{stream}" for stream in STREAMS)


def get_clump_names(config: ModelConfig) -> tuple[str, ...]:
    """Return the names of the clump specialists, in the order in which they run."""
    return tuple(f"clump{index + 1}" for index in range(config.clump_stages))


def get_network_names(config: ModelConfig) -> tuple[str, ...]:
    """Return the names of all networks in a model with this `config`."""
    cascade = [name for stage in range(config.stages) for name in get_stage_names(stage + 1)]
    specialists = (ISOLATED, *get_clump_names(config)) if config.clump_stages else ()
    return (*([SIZE_NETWORK] if config.sizing else []), *cascade, *specialists)


def get_backbone_config(config: ModelConfig, name: str) -> BackboneConfig:
    """Return the architecture of the network called `name`."""
    if config.sizing and name == SIZE_NETWORK:
        return config.sizing.network
    return config.backbone if name.startswith("stage") else config.specialist or config.backbone


def takes_context(config: ModelConfig, name: str) -> bool:
    """Return whether the network called `name` takes earlier maps as input.

    With routing, the first specialists do not, because they would repeat the first stage's merges.
    """
    context_free = (ISOLATED, *get_clump_names(config)[:1]) if config.refinement.routing else ()
    return name not in (SIZE_NETWORK, *get_stage_names(1), *context_free)


def initialize_network(config: ModelConfig, name: str, key: jax.Array) -> Weights:
    """Return random weights for the network called `name`, from the PRNG `key`."""
    return initialize_weights(get_backbone_config(config, name), key, takes_context(config, name))


class NetworkSequence(NamedTuple):
    """The names of the networks to run on an image."""

    stages: tuple[tuple[str, ...], ...]  # a stage's prediction is the mean of its streams
    isolated: tuple[str, ...] = ()
    clumps: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, config: ModelConfig, fast: bool = False) -> NetworkSequence:
        """Return the whole cascade and the specialists or, if `fast`, only the first network."""
        if fast:
            return cls((get_stage_names(1)[:1],))
        stages = tuple(get_stage_names(stage + 1) for stage in range(config.stages))
        return cls(stages, (ISOLATED,) if config.clump_stages else (), get_clump_names(config))


@dataclass(frozen=True, eq=False)
class Model:
    """A trained model, as returned by `load_model` and `train`.

    Attributes:
        config: The architecture and the inference settings.
        networks: Each network's weights, by name.
        provenance: How the model was trained, and its scores.
        precision: The dtype for inference. None selects the fastest on the current device.
    """

    config: ModelConfig
    networks: Mapping[str, Weights] = field(repr=False)
    provenance: Mapping[str, Any] = field(default_factory=dict, repr=False)
    precision: Precision | None = None

    def get_weights(self, name: str) -> Weights:
        """Return the weights of the network called `name`, in `precision` on the default device."""
        key = name, jax.config.jax_default_device  # type: ignore[attr-defined]
        if key not in self._device_weights:
            precision = self.precision or get_fastest_precision()
            weights = convert_weights(self.networks[name], precision)
            self._device_weights[key] = jax.device_put(weights)
        return self._device_weights[key]

    @cached_property
    def _device_weights(self) -> dict[tuple[str, Any], Weights]:
        return {}

    @cached_property
    def hash(self) -> str:
        """A digest of the config and all weights, as 16 hexadecimal digits."""
        digest = hashlib.sha256(self.config.model_dump_json().encode())
        for leaf in jax.tree.leaves(dict(self.networks)):
            digest.update(np.ascontiguousarray(leaf).data)
        return digest.hexdigest()[:16]

    def with_settings(self, section: str, **values: Any) -> Model:
        """Return a model with the same weights, and some config values replaced.

        Args:
            section: The field of `config` to change, such as "decoding".
            **values: New values for fields of that section. They are not validated.
        """
        updated = getattr(self.config, section).model_copy(update=values)
        return replace(self, config=self.config.model_copy(update={section: updated}))

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle host arrays, which each worker copies to its own device.
        networks = jax.device_get(dict(self.networks))
        return Model, (self.config, networks, dict(self.provenance), self.precision)
