"""A training step, and a loop over it that resumes exactly."""
