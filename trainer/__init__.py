"""One rank's work, and the formats that it shares with the launcher."""
