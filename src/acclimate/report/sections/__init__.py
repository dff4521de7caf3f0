"""The report is every file templates/sections/NN-NAME.html, in the order of their numbers.

A template is given `summary` and `content`, which is RUN/report.json. If this package has a module
NAME, the template also gets what its `values(run, summary)` returns, and is left out if that is
None. A fault in either costs that section alone.
"""
