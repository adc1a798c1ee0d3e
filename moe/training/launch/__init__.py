"""Finding the devices, and starting a process for each."""
