"""The folder of the command `search cnas`."""

from latency_tables.base.outputs import make_folder
from pfnas_client.cnas.plot import draw_front
from pfnas_client.cnas.rounds import MAX_EVALUATIONS, Search
from pfnas_client.cnas.saved_search import FILE_NAME, SAVED_SEARCH, read_saved_search
from pfnas_client.results_folder import ResultsFolder
from pfnas_client.search.released import released_receipts
from pfnas_client.search.winners import RESULTS_FILE, Winner, existing_winner_files, result_files

_PICTURE = "front.png"


def require_replaceable(folder: ResultsFolder, top: int) -> None:
    """Reads the folder's receipts, and checks that every file of a search may be written."""
    saved = read_saved_search(folder.path / FILE_NAME)
    if saved:
        is_released = saved.version == 1
        folder.receipts = (
            released_receipts(folder.path, [_PICTURE]) if is_released else saved.receipts
        )
    folder.require_replaceable([FILE_NAME], SAVED_SEARCH)
    winners = existing_winner_files(folder.path, range(1, min(top, MAX_EVALUATIONS) + 1))
    folder.require_replaceable([RESULTS_FILE, _PICTURE, *winners])


def open_folder(folder: ResultsFolder, search: Search, top: int) -> None:
    """Makes the folder, and resumes the search from it if it can."""
    folder.inputs += search.accuracy.inputs
    require_replaceable(folder, top)
    make_folder(folder.path)
    search.keep_in(folder.path / FILE_NAME, folder.force)
    search.receipts = folder.receipts


def write_results(folder: ResultsFolder, search: Search, winners: list[Winner]) -> None:
    """Writes the winners, which are named by their rank, and the picture."""

    def store() -> None:
        search.receipts = folder.receipts
        search.save(finished=True)

    pictures = {_PICTURE: draw_front(search.history, winners)}
    folder.publish(result_files(winners, range(1, len(winners) + 1), pictures), store)
