"""What runs before and after training."""
