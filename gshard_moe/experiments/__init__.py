"""Whatever trains several runs, or one run from another: sweeps and distillation."""
