"""From records of conversations to packed sequences in which only the assistant counts in the loss."""
