"""What every stage shares: hazards, source places, errors, and access to torch."""
