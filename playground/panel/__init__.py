"""The parameter panel that the tabs share."""
