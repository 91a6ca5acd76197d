"""The three kinds of node, and how they are lowered, read and costed."""
