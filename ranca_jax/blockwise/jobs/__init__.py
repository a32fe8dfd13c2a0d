"""The implementations of `BlockJob`."""
