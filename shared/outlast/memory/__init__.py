"""What an agent remembers: entries, episodes, and the passes that turn one into the other."""
