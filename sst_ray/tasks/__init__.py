"""One file for each task, with its targets, loss, outputs and metrics; and the predictors that apply its models."""
