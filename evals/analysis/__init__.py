"""What a stored run says: statistics, verdicts and reports. Needs no model."""
