"""Local and remote files behind one interface."""
