#!/usr/bin/env python3
"""Summarise a trace from /stop_profile: for each size of step, the microseconds that each kernel and host phase takes.

A kernel's figure is its mean time per launch.  `idle` is the device's wait before the step.

    kernel_times.py traces/tokmill-123.trace.json
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from typing import Any

Event = dict[str, Any]
HOST_TRACK = 1


def split(events: list[Event], first: str) -> list[list[Event]]:
    """Runs of events that each begin with one named `first`."""
    runs: list[list[Event]] = []
    for event in sorted(events, key=lambda event: event["ts"]):
        if event["name"] == first:
            runs.append([])
        if runs:
            runs[-1].append(event)
    return runs


def means(runs: list[list[Event]]) -> str:
    times = defaultdict(list)
    for run in runs:
        for event in run:
            times[event["name"]].append(event["dur"])
    return ", ".join(f"{name} {mean(values):.1f}" for name, values in times.items() if name != "idle")


def end(run: list[Event]) -> float:
    return float(run[-1]["ts"] + run[-1]["dur"])


def summarise(trace: Path, most: int) -> None:
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    host = split([event for event in events if event["tid"] == HOST_TRACK], "forward")
    device = split([event for event in events if event["tid"] != HOST_TRACK], "place")
    sizes = defaultdict(list)
    for index, (phases, _) in enumerate(zip(host, device, strict=False)):
        sizes[1 << (phases[0]["args"]["tokens"] - 1).bit_length()].append(index)
    busy = [end(kernels) - kernels[0]["ts"] for kernels in device]
    for tokens, steps in sorted(sizes.items(), key=lambda size: -sum(busy[step] for step in size[1]))[:most]:
        idle = median(device[step][0]["ts"] - end(device[step - 1]) if step else 0 for step in steps)
        print(f"{len(steps)} steps of up to {tokens} tokens: {mean(busy[step] for step in steps):.0f}, idle {idle:.0f}")
        print(f"  device: {means([device[step] for step in steps])}")
        print(f"  host: {means([host[step] for step in steps])}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--sizes", type=int, default=4, help="how many sizes to show, costliest first (4)")
    args = parser.parse_args()
    summarise(args.trace, args.sizes)
