"""What a stored run says: statistics, verdicts, findings and the recommendation. Needs no model."""
