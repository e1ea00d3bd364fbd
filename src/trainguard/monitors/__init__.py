"""What shows only over many steps. Monitors know the guards, and the guards do not know them."""
