"""The demo and the three digit shifts, trained from scratch with no settings."""

import json

from suites import acclimate, header, pairs, parser, row, timed_adapt

arguments = parser(__doc__)
arguments.add_argument("--only", nargs="+", help="demo, or pairs such as usps-mnist")
arguments = arguments.parse_args()

if not arguments.only or "demo" in arguments.only:
    output, seconds, memory = acclimate("demo")
    print(f"{output}\nDemo: {seconds:.0f} s, {memory:.2f} GB")

header("Pair", "Source only", "auto", "Seconds", "Peak GB")
for pair in pairs(arguments.data, "digits"):
    if arguments.only and pair.name not in arguments.only:
        continue
    run = arguments.out / "digits" / pair.name
    seconds, memory, _ = timed_adapt(run, pair.source, pair.target)
    test = pair.target.with_name(pair.target.name.replace("train", "test"))
    scores = [
        json.loads(acclimate("evaluate", run, test, "--json", "--model", model)[0])["accuracy"]
        for model in ("baseline", "delivered")
    ]
    row(pair.name, *(f"{100 * score:.2f}" for score in scores), round(seconds), f"{memory:.2f}")
