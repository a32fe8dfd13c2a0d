"""Orbax checkpoints of one phase: the weights and optimizer state of each stream."""

from pathlib import Path

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp

from ranca_jax.training.step import TrainState


class CheckpointStore:
    """Keeps the latest checkpoint in `directory`.

    Leaves are stored by position, so that a checkpoint does not depend on optax's class names.
    """

    def __init__(self, directory: Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(directory.resolve(), options=options)

    def save(self, step: int, states: list[TrainState]) -> None:
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(states)]
        self._manager.save(step, args=ocp.args.StandardSave(leaves))

    def restore(self, initial_states: list[TrainState]) -> tuple[int, list[TrainState]]:
        """Return the latest step and its states, or 0 and `initial_states` if none was saved."""
        step = self._manager.latest_step()
        if step is None:
            return 0, initial_states
        expected, structure = jax.tree.flatten(jax.tree.map(np.asarray, initial_states))
        leaves = self._manager.restore(step, args=ocp.args.StandardRestore(expected))
        chex.assert_trees_all_equal_shapes(leaves, expected)  # Orbax does not check shapes.
        return step, jax.tree.unflatten(structure, leaves)
