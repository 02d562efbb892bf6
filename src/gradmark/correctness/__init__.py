"""Whether an implementation's values and gradients are right."""
