"""What is measured: the inputs, the contestants and the targets."""
