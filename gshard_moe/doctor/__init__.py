"""What `doctor` checks before a long job."""
