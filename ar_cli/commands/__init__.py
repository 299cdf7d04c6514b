"""The commands: their arguments, options and help.

`ar -h` imports all of these modules, so each command imports `purra` and its action inside its
function.
"""
