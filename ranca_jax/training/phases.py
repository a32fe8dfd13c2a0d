"""The order in which networks are trained, and the data half and context of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ranca_jax.model import ISOLATED, SIZE_NETWORK, STREAMS, NetworkSequence, get_clump_names
from ranca_jax.training.config import Schedule, TrainConfig

Role = Literal["size", "cascade", "isolated", "clump"]


@dataclass(frozen=True)
class NetworkTrainingSpec:
    """One network to train.

    Attributes:
        name: The network's key in `Model.networks`.
        role: What the network predicts, which decides how its patches are sampled.
        halves: The halves of the data whose labels it is trained on.
        parent: The network whose weights it starts from.
        context_stages: The cascade stages that run before it, each as its streams a and b.
        context_clumps: The networks of the clump chain that run before it.
        is_cross_trained: Whether a half's context comes from the other half's stream.
    """

    name: str
    role: Role
    halves: tuple[str, ...]
    parent: str | None = None
    context_stages: tuple[tuple[str, ...], ...] = ()
    context_clumps: tuple[str, ...] = ()
    is_cross_trained: bool = True

    def get_context_sequence(self, half: str) -> NetworkSequence | None:
        """Return the networks that compute the context for `half`, or None if there are none.

        With cross-training, the cascade streams are those that were not trained on `half`. The
        clump chain is the one that inference uses, though it was trained on both halves: skipping
        part of it would train this network on contexts that it never gets at inference.
        """
        stream_index = STREAMS.index(half) ^ self.is_cross_trained
        stages = tuple((names[stream_index],) for names in self.context_stages)
        return NetworkSequence(stages, (), self.context_clumps) if stages else None


@dataclass(frozen=True)
class Phase:
    """Networks that are trained at the same time, on one schedule."""

    name: str
    specs: Sequence[NetworkTrainingSpec]
    schedule: Schedule
    validation_sequence: NetworkSequence | None = None  # the networks to score after this phase

    def with_steps(self, step_count: int) -> Phase:
        return replace(self, schedule=self.schedule.model_copy(update={"steps": step_count}))


def _plan_cascade_phases(config: TrainConfig) -> list[Phase]:
    stages = NetworkSequence.from_config(config.model).stages
    phases = []
    for index, names in enumerate(stages):
        parents = stages[index - 1] if index and config.warm_start else (None, None)
        specs = [
            NetworkTrainingSpec(
                name, "cascade", (half,), parent, stages[:index], (), config.cross_training
            )
            for name, half, parent in zip(names, STREAMS, parents, strict=True)
        ]
        schedule = config.schedules.later_stages if index else config.schedules.first_stage
        sequence = NetworkSequence(stages[: index + 1])
        phases.append(Phase(f"stage{index + 1}", specs, schedule, sequence))
    return phases


def _plan_specialist_phases(config: TrainConfig) -> list[Phase]:
    """Plan the clump chain and the isolated specialist. Each fine-tunes an earlier network."""
    clump_names = get_clump_names(config.model)
    full_sequence = NetworkSequence.from_config(config.model)
    stages = full_sequence.stages
    context_stages = stages[:1] if config.model.refinement.routing else stages
    parents = (context_stages[-1][0], *clump_names)

    def create_spec(
        name: str, role: Role, parent: str, context_clumps: tuple[str, ...]
    ) -> NetworkTrainingSpec:
        return NetworkTrainingSpec(
            name, role, STREAMS, parent, context_stages, context_clumps, config.cross_training
        )

    clump_phases = [
        Phase(
            name,
            [create_spec(name, "clump", parents[index], clump_names[:index])],
            config.schedules.clumps,
            NetworkSequence(stages, (), clump_names[: index + 1]),
        )
        for index, name in enumerate(clump_names)
    ]
    isolated_parent = clump_names[0] if config.model.specialist else parents[0]
    isolated_spec = create_spec(ISOLATED, "isolated", isolated_parent, ())
    isolated_phase = Phase(ISOLATED, [isolated_spec], config.schedules.isolated, full_sequence)
    return [*clump_phases, isolated_phase]


def plan_phases(config: TrainConfig) -> list[Phase]:
    """Return the phases of `config` in order: size network, cascade stages, specialists."""
    size_spec = NetworkTrainingSpec(SIZE_NETWORK, "size", STREAMS)
    return [
        *(
            [Phase(SIZE_NETWORK, [size_spec], config.schedules.sizer)]
            if config.model.sizing
            else []
        ),
        *_plan_cascade_phases(config),
        *(_plan_specialist_phases(config) if config.model.clump_stages else []),
    ]
