"""What happens between steps, one callback a file."""
