"""acclimate compare with the paper's views and with ours, under three shifts and under none."""

import numpy as np
from suites import acclimate, assignments, parser

from acclimate.research.demo import demo_data

arguments = parser(__doc__)
arguments.add_argument("--only", nargs="+", default=["demo", "mnistm", "series", "cifar10"])
arguments.add_argument("--views", nargs="+", default=["paper", "tuned"])
arguments.add_argument("--seeds", type=int, default=5)
arguments = arguments.parse_args()
data, out = arguments.data, arguments.out / "compare"
out.mkdir(parents=True, exist_ok=True)

small, mnist = out / "small_digits.npz", out / "mnist_5k.npz"
if "demo" in arguments.only:
    for path, items in zip((small, mnist), demo_data(), strict=True):
        np.savez(path, images=items.content, labels=items.labels.astype(str))

digits, cifar, worn = data / "digits", data / "cifar10", data / "wild/signals/activity_positions"
mnistm = [digits / f"{name}.npz" for name in ("mnist_train", "mnistm_train", "mnistm_test")]
STUDIES = {
    "demo": [small, mnist, mnist],
    "mnistm": mnistm,
    "series": [worn / "right_arm.npz", worn / "left_arm.npz", worn / "left_arm.npz"],
    "cifar10": [cifar / "train", cifar / "train", cifar / "test", "--label-fraction", 0.1],
}
for name in arguments.only:
    source, target, test, *more = STUDIES[name]
    more += assignments(steps=800 if name == "cifar10" else 400)
    if name != "series":  # At 32 px the paper pretrains with SimCLR.
        more += assignments(**{"depth": 1, "pretrain.method": "simclr"})
    else:
        more += assignments(local_crops=0)
    for views in arguments.views:
        options = ["--views", views, "--seeds", arguments.seeds, "--out", out / f"{name}-{views}"]
        if (name, views) == ("demo", "paper"):
            options += ["--ablation", "--probes"]
        print(name, views, flush=True)
        print(acclimate("compare", source, target, "--test", test, *options, *more)[0])
