"""Reading and writing audio files, and what the commands print."""
