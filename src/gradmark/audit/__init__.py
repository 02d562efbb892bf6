"""`gradmark audit`: records a training step, and judges each hand-written backward in it."""
