"""Plans a graph in a JSON file, and prints the schedule as a list of node indices.

The file is {"nodes": [{"size": ..., "cost": ..., "inputs": [...]}]}, in a valid order.
"""

import argparse
import json
import os
import sys
import tempfile
import time

from memfit.planner.frontier import SOLVERS, Frontier
from memfit.planner.graph import Graph, Operator


def read_graph(path):
    with open(path, encoding="utf-8") as file:
        nodes = json.load(file)["nodes"]
    operators = (
        Operator(f"node {k}", tuple(node["inputs"]), (k,), float(node["cost"]))
        for k, node in enumerate(nodes)
    )
    return Graph(tuple(int(node["size"]) for node in nodes), tuple(operators))


def planned_afresh(graph, solver="anneal"):
    """The frontier, with no help from the cache, and the seconds that it took."""
    before = os.environ.get("MEMFIT_CACHE_DIR", "")
    with tempfile.TemporaryDirectory() as os.environ["MEMFIT_CACHE_DIR"]:
        start = time.perf_counter()
        frontier = Frontier(graph, solver)
        frontier.leanest()
        seconds = time.perf_counter() - start
    os.environ["MEMFIT_CACHE_DIR"] = before
    return frontier, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph")
    parser.add_argument("--budget", type=int, required=True, metavar="BYTES")
    parser.add_argument("--solver", choices=SOLVERS, default=SOLVERS[0])
    args = parser.parse_args()
    try:
        graph = read_graph(args.graph)
        frontier, seconds = planned_afresh(graph, args.solver)
    except (KeyError, TypeError) as error:
        parser.error(f"{args.graph} has no nodes with size, cost and inputs: {error!r}")
    except (OSError, ValueError) as error:
        parser.error(f"{args.graph}: {error}")
    schedule = frontier.schedule(args.budget)
    if schedule is None:
        lowest = frontier.leanest().peak_bytes
        sys.exit(f"No schedule was found within {args.budget}. The lowest peak found is {lowest}.")
    print(json.dumps(schedule.order))
    extra, least = schedule.extra_seconds, frontier.least_extra_seconds(args.budget)
    total = graph.cost_seconds or 1
    print(
        f"peak {schedule.peak_bytes}, cost {extra / total:+.3%}, bound {least / total:+.3%}, "
        f"planned in {seconds:.1f} s",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main()
