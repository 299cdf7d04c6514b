"""Stores that released versions wrote. They never change, and every later version must open them."""
