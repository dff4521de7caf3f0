"""Choosing a model without target labels.

`validation` and `groups` test each adapter where the answers are known. `verdict` and `regression`
check the best one on the target. `delivery` turns that evidence into the one decision.
"""
