"""Stores that released versions wrote. They never change, and later versions must open them."""
