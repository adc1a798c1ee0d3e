"""`moe eval`: a stored model's loss and routing on a text."""
