"""What a trace depends on besides its arguments, and the check that none of that has changed.

`accesses` reads from bytecode what a function looks up, `reach` follows that through the program's objects, and `guard`
repeats the lookups on each call. `impurity` finds what no guard can hold, such as a random draw.
"""
