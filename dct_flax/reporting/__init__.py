"""What people read and look at: progress, plots, and their own names kept as text."""
