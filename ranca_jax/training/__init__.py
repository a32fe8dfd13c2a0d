"""Training of a model from labelled and simulated images."""
