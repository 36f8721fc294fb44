"""What one agent does for the whole job: start attempts, commit checkpoints, keep the record."""
