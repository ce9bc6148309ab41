"""From a file, the Hub or a Python object to the examples that a model reads.

`files` and `sources` give `Rows`, a table of named columns. `roles` says which columns are the
inputs and the label, and `decoding` makes a `Table` of them. `given` and `given_table` do the same
for Python objects. A bundle stores the `Table`, a task changes it, and it becomes `Examples`.
"""
