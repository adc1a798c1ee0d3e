# Writes profile.json in the run's folder, and prints where a step's time goes.
profile_steps: 3
