name: csv # metrics.csv in the run's folder
