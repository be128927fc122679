"""Training: recipes, samples, the optimisation step and the run."""
