"""One optimizer step up to its gradient: the terms, the objective that adds them, and the runners that drive it."""
