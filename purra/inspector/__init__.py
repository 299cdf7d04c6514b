"""The pages of `ar ui`. Nothing here is public."""
