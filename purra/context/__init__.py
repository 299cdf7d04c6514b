"""What a model is shown: material from the host, and a conversation kept inside its window."""
