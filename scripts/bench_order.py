"""The quality of the order, on indexes alone: the useful share, mixing, and a classifier's loss.

python scripts/bench_order.py
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.order.figures import (
    BALANCED,
    BUDGET,
    by_rank,
    classes_seen,
    figures,
    planner_of,
    single_task_steps,
    two_tasks,
    useful_share,
)
from tests.synthetic import stored_items, thinkmorph_items

SEEDS = range(3)
CLASSES, PER_CLASS, FEATURES, RANKS = 200, 1000, 64, 8


def balance():
    print("The useful share on 8 / 64 ranks, the worst of three seeds")
    print("| lengths | batches | order 1 | now | must |")
    for make, settings, must in BALANCED:
        cells = []
        for version in (1, 2):
            planners = [planner_of(make(seed), seed, version, **settings) for seed in SEEDS]
            shares = (min(useful_share(p, ranks) for p in planners) for ranks in (8, 64))
            cells.append(" / ".join(f"{share:.1%}" for share in shares))
        cells[0] = cells[0] if "token_budget" in settings else ""
        print(f"| {make.__name__} | {settings} | {' | '.join(cells)} | {must:.0%} |")


def mixing():
    print("\n25,000 samples shaped like ThinkMorph on 8 ranks, the worst of three seeds")
    for settings in ({"batch_size": 8}, {}, {"pack": True}):
        planners = (planner_of(thinkmorph_items(s), s, **BUDGET, **settings) for s in SEEDS)
        runs = [figures(planner) for planner in planners]
        worst = (f"{name} {max(run[name] for run in runs):.3f}" for name in runs[0])
        print(f"  {BUDGET | settings}:", ", ".join(worst))
    for version in (1, 2):
        planners = (
            planner_of(two_tasks(n), 0, version, batch_size=8) for n in range(8192, 12288, 8)
        )
        single = max(single_task_steps(planner, RANKS) for planner in planners)
        planner = planner_of(stored_items([np.full(1_000_000, 1000)]), 0, version, batch_size=8)
        seen = [len(classes_seen(planner, 1000, ranks, slice(100))) for ranks in (1, RANKS)]
        print(
            f"order {version}: at most {single:.1%} of steps hold a single task, over 512 sizes; "
            f"100 steps see {seen[0]} of 1,000 classes on one rank and {seen[1]} on eight"
        )


def held_out_loss(steps, seed):
    """Softmax regression on overlapping Gaussian classes, after one pass of plain SGD."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 0.4, (CLASSES, FEATURES))
    labels, held = np.arange(CLASSES).repeat(PER_CLASS), np.arange(CLASSES).repeat(50)
    points, tests = (centres[y] + rng.normal(size=(len(y), FEATURES)) for y in (labels, held))
    weights = np.zeros((FEATURES, CLASSES))

    def chances(inputs):
        scores = np.exp(inputs @ weights)
        return scores / scores.sum(1, keepdims=True)

    for step in steps:
        errors = chances(points[step])
        errors[np.arange(len(step)), labels[step]] -= 1
        weights -= 0.3 * points[step].T @ errors / len(step)
    return -np.log(chances(tests)[np.arange(len(held)), held]).mean()


def classifier():
    print("\nHeld-out loss after one epoch, against a full shuffle's; 8 ranks of 8, three seeds")
    orders = {"order 1": (1, {}), "now": (2, {}), "balance=True": (2, {"balance": True})}
    losses = {}
    for seed in SEEDS:
        rng, count = np.random.default_rng([seed, 1]), CLASSES * PER_CLASS
        full = held_out_loss(rng.permutation(count).reshape(-1, 8 * RANKS), seed)
        noise, typical = rng.normal(size=count), rng.normal(size=CLASSES).repeat(PER_CLASS)
        kinds = {"unrelated to": noise, "half decided by": (noise + typical) / np.sqrt(2)}
        for kind, spread in kinds.items():
            items = stored_items([(1000 * np.exp(0.5 * spread)).astype(np.int64)])
            for name, (version, settings) in orders.items():
                ranks = by_rank(
                    planner_of(items, seed, version, batch_size=8, **settings), 0, RANKS
                )
                loss = held_out_loss(map(np.concatenate, zip(*ranks, strict=True)), seed)
                losses.setdefault((kind, name), []).append(loss / full - 1)
    for (kind, name), found in losses.items():
        print(f"  lengths {kind} the class, {name}:", ", ".join(f"{x:+.1%}" for x in found))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    balance()
    mixing()
    classifier()
