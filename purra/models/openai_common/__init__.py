"""Code shared by the Chat Completions and Responses gateways."""
