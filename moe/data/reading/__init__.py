"""The user's files: which they are, and their text, records or ready tokens."""
