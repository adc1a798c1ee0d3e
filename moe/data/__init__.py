"""From text to the batches of each step."""
