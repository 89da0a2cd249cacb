"""What a recipe works with: inputs, stages, models, the clock and the plan."""
