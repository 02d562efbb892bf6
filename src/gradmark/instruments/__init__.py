"""What a worker measures with: clocks, allocation tracking and gradient checks."""
