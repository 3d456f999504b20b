"""What a backend is asked: axes, limits, recipes, the plan of a run, and the case itself."""
