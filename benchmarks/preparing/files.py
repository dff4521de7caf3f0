"""Finding an original file, and writing a domain."""

import numpy as np


def every(originals, pattern):
    """Archives nest their files in folders of their own choosing."""
    found = sorted(path for path in originals.rglob(pattern) if "__MACOSX" not in path.parts)
    if not found:
        raise FileNotFoundError(f"The download has no {pattern}.")
    return found


def one(originals, pattern):
    return every(originals, pattern)[0]


def some(count, most):
    """Up to `most` of `count` positions, shuffled. RandomState is the same in every release."""
    return np.random.RandomState(0).permutation(count)[:most]


def write_tables(out, domains, most):
    for name, table in domains.items():
        if table.empty:
            raise ValueError(f"No row belongs to {name}.")
        columns = [*table.columns.drop("label"), "label"]
        table.iloc[some(len(table), most)][columns].to_csv(out / f"{name}.csv", index=False)


def split(table, values, domains):
    """`domains` gives the values that put a row in each."""
    return {name: table[values.isin(own)] for name, own in domains.items()}
