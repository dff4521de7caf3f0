"""The one pipeline: read, features, baseline, candidates, evidence, deliver, write.

Start at `fit.fit`, which shows the whole algorithm. `job` reads the inputs of `adapt` and
`transfer` for it, and `update` gives it a finished run's stored features. `results` writes the run
for all three. `labelling` starts the labelling page, whose button calls `update`.
"""
