"""Fine-tuning of a trained model on a user's labelled images."""
