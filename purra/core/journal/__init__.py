"""The events of a journal, and the bytes that they are stored as."""
