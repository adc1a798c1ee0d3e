name: reference # a plain loop over the experts: the oracle of the others
