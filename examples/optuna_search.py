"""Finds the most MACs that fit a latency budget, with Optuna.

Usage: python optuna_search.py TABLE BUDGET_MS
"""

import sys

import optuna

from latency_tables import load_table

table, budget_ms = load_table(sys.argv[1]), float(sys.argv[2])
space = table.space
if budget_ms < table(space.smallest()):
    sys.exit(f"no net is as fast as {budget_ms} ms")


def objective(trial: optuna.Trial) -> float:
    """Returns the score of the trial's arch, which is negative if the arch is over the budget."""
    lists = {"r": trial.suggest_categorical("r", space.resolutions)}
    for name, choice in space.spec["choices"].items():
        lists[name] = [
            trial.suggest_categorical(f"{name}[{position}]", choice["options"])
            for position in range(choice["count"])
        ]
    arch = space.parse(lists)
    trial.set_user_attr("arch", str(arch))
    if table(arch) > budget_ms:
        return budget_ms - table(arch)
    return arch.counts.macs / 1e6  # Put your accuracy in the place of MACs.


def smallest_trial() -> dict:
    """Returns the parameters with which `objective` makes the smallest arch."""
    lists = space.smallest().to_dict()
    params = {"r": lists.pop("r")[0]}
    for name, values in lists.items():
        params |= {f"{name}[{position}]": value for position, value in enumerate(values)}
    return params


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
study.enqueue_trial(smallest_trial())  # At least one trial is then within the budget.
study.optimize(objective, n_trials=100)
print(study.best_trial.user_attrs["arch"])
