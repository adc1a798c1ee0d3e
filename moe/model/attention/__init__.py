"""The kinds of attention, and what they share."""
