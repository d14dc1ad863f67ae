"""What the command `search pfnas` is asked to do, and the folder that it writes."""

from dataclasses import dataclass

from latency_tables.base.identifiers import digest
from latency_tables.base.outputs import make_folder
from latency_tables.errors import InputError, listing
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table
from pfnas_client.pfnas.frontier import Frontier
from pfnas_client.pfnas.frontier_file import (
    CONTROLLER,
    FILE_NAME,
    SavedFrontier,
    read_frontier,
    source_change,
    write_frontier,
)
from pfnas_client.pfnas.methods import DEFAULT_BUDGET_COUNT
from pfnas_client.pfnas.plots import draw_frontier, draw_histograms
from pfnas_client.results_folder import ResultsFolder
from pfnas_client.search.accuracy import Accuracy
from pfnas_client.search.released import released_receipts
from pfnas_client.search.settings import SearchSettings, settings_change, space_settings, table_hash
from pfnas_client.search.sources import SourceOptions
from pfnas_client.search.triplets import Triplets
from pfnas_client.search.winners import RESULTS_FILE, Winner, existing_winner_files, result_files

_FRONTIER_PICTURE, _HISTOGRAMS_PICTURE = _PICTURES = ["frontier.png", "histograms.png"]


@dataclass(frozen=True, kw_only=True)
class SearchPlan:
    """Everything that decides what a search finds."""

    space: Space
    table: Table | None
    accuracy: Accuracy
    options: SourceOptions
    budget_in: str
    budgets: list[float]
    """This is empty for the default budgets."""
    method: str
    per_budget: bool
    samples: int
    measure_samples: bool
    triplets: Triplets | None
    steps: int
    seed: int

    def settings(self) -> SearchSettings:
        """Returns all of the plan but its accuracy source, in the form that is stored."""
        triplets = digest([column.tolist() for column in self.triplets or ()])
        return space_settings(self.space) | {
            "the table": table_hash(self.table) if self.table else "",
            "the budgets": f"{self.budget_in} {listing(sorted(self.budgets))}",
            "the method": f"{self.method} {self.per_budget}",
            "the samples": f"{self.samples} {self.measure_samples} {triplets}",
            "the steps": str(self.steps),
            "the seed": str(self.seed),
        }


def open_folder(folder: ResultsFolder, plan: SearchPlan) -> None:
    """Checks that every file of the search may be written, and makes the folder.

    Without --force, a search that the folder holds may be replaced only by the very same search.
    """
    file = folder.path / FILE_NAME
    folder.require_replaceable([FILE_NAME], CONTROLLER)
    saved = read_frontier(file) if CONTROLLER.recognises(file) else None
    if saved:
        is_released = saved.about.version == 1
        receipts = saved.about.receipts
        folder.receipts = released_receipts(folder.path, _PICTURES) if is_released else receipts
        change = None if folder.force else _change_since(saved, plan)
        if change:
            raise InputError(
                f"{folder.path} holds another search: {change}. Choose another -o, or add --force "
                "to replace it"
            )
    winners = existing_winner_files(folder.path, plan.budgets or None)
    folder.require_replaceable([RESULTS_FILE, *_PICTURES, *winners])
    make_folder(folder.path)


def save_controller(folder: ResultsFolder, plan: SearchPlan, frontier: Frontier) -> None:
    """Writes `controller.npz`, with the folder's receipts as they stand."""
    write_frontier(
        frontier,
        folder.path / FILE_NAME,
        force=folder.force,
        options=plan.options,
        settings=plan.settings(),
        receipts=folder.receipts,
    )


def write_results(
    folder: ResultsFolder, plan: SearchPlan, frontier: Frontier, winners: list[Winner]
) -> None:
    """Writes the winners, which are named by their budgets, and the pictures."""
    pictures = {
        _FRONTIER_PICTURE: draw_frontier(frontier, winners),
        _HISTOGRAMS_PICTURE: draw_histograms(frontier),
    }
    files = result_files(winners, frontier.budgets, pictures)
    folder.publish(files, lambda: save_controller(folder, plan, frontier))


def _change_since(saved: SavedFrontier, plan: SearchPlan) -> str | None:
    """Says how the plan differs from the saved search, or returns None if it does not."""
    if saved.about.version == 1:
        change = _change_since_release(saved.frontier, plan)
    else:
        change = settings_change(saved.about.settings, plan.settings())
    return change or source_change(saved.frontier, plan.accuracy)


def _change_since_release(old: Frontier, plan: SearchPlan) -> str | None:
    """Compares the settings that the first release stored. The samples and steps are not there."""
    if plan.budgets:
        has_same_budgets = sorted(old.budgets) == sorted(plan.budgets)
    else:
        has_same_budgets = len(old.budgets) == DEFAULT_BUDGET_COUNT
    old_space, old_table = old.cost.space, old.cost.table
    if plan.table:
        has_same_table = old_table is not None and old_table.id == plan.table.id
    else:
        has_same_table = old_table is None or old_table.source.kind == "fit"
    is_same = (
        has_same_budgets
        and has_same_table
        and space_settings(old_space) == space_settings(plan.space)
        and (old.cost.kind, old.method, old.seed) == (plan.budget_in, plan.method, plan.seed)
    )
    return None if is_same else "it has other settings"
