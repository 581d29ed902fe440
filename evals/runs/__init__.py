"""Planning, generating and storing a run."""
