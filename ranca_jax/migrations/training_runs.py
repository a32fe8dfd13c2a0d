"""Training runs of older releases: whether each can be resumed, and with which defaults."""

from typing import Any


def get_stored_defaults(identity: dict[str, Any]) -> dict[str, Any]:
    """Return a stored run's value of each config key whose default has changed since 0.1.0."""
    return {"round_steps": identity["config"]["round_steps"]}


def get_unresumable_reason(identity: dict[str, Any], is_finished: bool) -> str | None:
    """Return why this release cannot resume a stored run, or None if it can.

    Args:
        identity: the content of the run's training.json or finetuning.json. Its config needs no
            conversion, since every setting added after version 1 has a default.
        is_finished: whether the run's directory holds a model.

    Returns:
        A phrase to follow the directory's path in an error message, or None.
    """
    if identity["format_version"] != 1:
        return None
    if is_finished:
        return "was written by release 0.1.0 and holds a finished run, which --model can use"
    return (
        "was written by release 0.1.0 and holds an unfinished run, which only that release can "
        "resume because the networks have changed"
    )
