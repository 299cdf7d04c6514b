"""One module for each runtime. It has an async context manager, `start(scene, variant)`.

That builds an agent with the one tool, `look`, on a model that follows the scene, and gives a
function that makes one new Run with the input "go". The function returns the Run's answer; if
`scene.streams`, it must put that together from the deltas, as a reader receives them.
"""
