"""acclimate compare on the demo pair, on MNIST to MNIST-M, and on CIFAR-10 with no shift."""

import numpy as np
from suites import acclimate, assignments, parser

from acclimate.research.demo import demo_data

arguments = parser(__doc__)
arguments.add_argument("--only", nargs="+", default=["demo", "mnistm", "cifar10"])
arguments = arguments.parse_args()
data, out = arguments.data, arguments.out / "compare"
out.mkdir(parents=True, exist_ok=True)

small, mnist = out / "small_digits.npz", out / "mnist_5k.npz"
if "demo" in arguments.only:
    for path, items in zip((small, mnist), demo_data(), strict=True):
        np.savez(path, images=items.content, labels=items.labels.astype(str))

digits, cifar = data / "digits", data / "cifar10"
STUDIES = {
    "demo": [small, mnist, "--test", mnist, "--ablation"],
    "mnistm": [
        digits / "mnist_train.npz",
        digits / "mnistm_train.npz",
        "--test",
        digits / "mnistm_test.npz",
        "--ablation",
    ],
    "cifar10": [
        cifar / "train",
        cifar / "train",
        "--test",
        cifar / "test",
        "--label-fraction",
        0.1,
    ],
}
STEPS = {"demo": 400, "mnistm": 600, "cifar10": 800}
for name in arguments.only:
    sizes = assignments(steps=STEPS[name], depth=1, local_crops=0)
    print(name, acclimate("compare", *STUDIES[name], "--probes", "--out", out / name, *sizes)[0])
