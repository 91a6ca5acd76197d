"""What every public function starts from: its arguments as nodes, and its options."""
