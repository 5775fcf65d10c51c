"""The loss, the optimizers, the compiled step, and the loop around it."""
