"""The effective horizon of a tabular problem, from which default stepsizes are derived."""
