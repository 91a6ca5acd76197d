"""What makes a job the same job."""
