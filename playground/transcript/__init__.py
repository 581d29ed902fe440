"""The text in a tab: its turns, how they are generated and how they are shown."""
