name: tensorboard # tensorboard/ in the run's folder
