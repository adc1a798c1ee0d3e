"""One module per backend, found by its name. `moe.experts.backend.Backend` says what each must define."""
