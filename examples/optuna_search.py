"""The most MACs that fit a latency budget, with Optuna: python optuna_search.py TABLE BUDGET_MS"""

import sys

import optuna

from latency_tables import load_table

table, budget_ms = load_table(sys.argv[1]), float(sys.argv[2])
if budget_ms < table(smallest := table.space.smallest()):
    sys.exit(f"no net is as fast as {budget_ms} ms")


def objective(trial: optuna.Trial) -> float:
    choices = {"r": trial.suggest_categorical("r", table.space.resolutions)}
    for name, choice in table.space.spec["choices"].items():
        options, count = choice["options"], choice["count"]
        choices[name] = [trial.suggest_categorical(f"{name}{i}", options) for i in range(count)]
    arch = table.space.parse(choices)
    trial.set_user_attr("arch", str(arch))
    # Put your accuracy in the place of MACs.
    return arch.counts.macs / 1e6 if table(arch) <= budget_ms else budget_ms - table(arch)


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
start = smallest.to_dict()  # so that at least one trial is within the budget
study.enqueue_trial(
    {f"{k}{i}": v for k in start for i, v in enumerate(start[k])} | {"r": start["r"][0]}
)
study.optimize(objective, n_trials=100)
print(study.best_trial.user_attrs["arch"])
