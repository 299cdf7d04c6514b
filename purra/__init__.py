"""A durable asyncio runtime for LLM agents."""
